"""Every option of sbatch, by what becomes of it: it is honoured, changes nothing here, or is refused."""

from gpuyard.dialects.slurm.getopt import table

_HONOURED = table("""
    account,A= begin,b= chdir|workdir,D= clusters|cluster,M= comment= constraint,C= contiguous
    cpus-per-gpu= cpus-per-task,c= dependency,d= distribution,m= exclude,x= exclusive? gpu-bind= gpus,G=
    gpus-per-node= gpus-per-task= gres= help,h hold,H job-name,J= licenses,L= mail-type= mail-user= mem=
    mem-per-cpu= mem-per-gpu= mincpus= nice? no-kill,k? nodefile,F= nodelist,w= nodes,N= ntasks,n=
    ntasks-per-gpu= ntasks-per-node|tasks-per-node= overcommit,O partition,p= priority= qos,q= quiet,Q
    signal= time,t= tmp= tres-per-task= usage version,V wckey=
""")
_ONLY_FOR_SBATCH = table("""
    array,a= batch= error,e= export= export-file= get-user-env? ignore-pbs input,i= no-requeue open-mode=
    output,o= parsable propagate? requeue? test-only wait,W wrap=
""")
# Each allows something that never happens here, or asks for what always does.
_ALWAYS_MET = table("""
    delay-boot= oversubscribe,s stepmgr time-min= use-min-nodes verbose,v wait-all-nodes= kill-on-invalid-dep=
""")

_NOT_BOUND = "tasks are not bound to cores or sockets"
_WITHOUT_EFFECT = {
    "gres-flags= hint= mem-bind= ntasks-per-core= ntasks-per-socket= threads-per-core=": _NOT_BOUND,
    "acctg-freq= profile=": "jobs are not profiled",
    "extra=": "no plugin reads it",
    "oom-kill-step?": "a job that passes its memory limit is ended whole",
    "prefer=": "preferences don't affect placement, but --constraint does",
    "switches=": "placement does not consider the network",
}
_REFUSED = {
    "bb= bbf=": "there are no burst buffers; copy the data in the script",
    "cluster-constraint=": "there is one cluster; remove it",
    "consolidate-segments segment= spread-segments network= resv-ports?": "no network is managed; remove it",
    "container= container-id= runtime=": "use `gpuyard submit --image` to run the script in a container",
    "core-spec,S= thread-spec=": "no cores are set aside for the system; remove it",
    "cores-per-socket= extra-node-info,B= sockets-per-node=": "choose hosts with --constraint or --mincpus",
    "cpu-freq= gpu-freq= power=": "clocks and power are not changed for a job; remove it",
    "deadline=": "jobs are not dropped for being late; remove it, and cancel the job if need be",
    "gid= uid=": "a job runs as whoever submits it; submit it as that user",
    "gpus-per-socket=": "use --gpus-per-node",
    "mcs-label=": "use --exclusive to share a host with nobody",
    "mem-update=": "a job keeps its memory limit; remove it",
    "reboot": "hosts are not rebooted for a job; remove it",
    "reservation=": "remove it, since your jobs can use the nodes that are reserved for you without it",
    "resources=": "ask for counted resources with --licenses or --gres",
    "spread-job": "give the number of hosts with --nodes",
    "tres-bind=": "use --gpu-bind",
}

WITHOUT_EFFECT = {option.long: why for words, why in _WITHOUT_EFFECT.items() for option in table(words)}
REFUSED = {option.long: remedy for words, remedy in _REFUSED.items() for option in table(words)}

JOB_OPTIONS = (*_HONOURED, *_ALWAYS_MET, *table(" ".join((*_WITHOUT_EFFECT, *_REFUSED))))
"""Those that sbatch, salloc and srun share."""
SBATCH_OPTIONS = (*JOB_OPTIONS, *_ONLY_FOR_SBATCH)

VARIABLES = {
    **{
        name.upper().replace("-", "_"): name
        for name in """
            account acctg-freq batch clusters constraint container container-id core-spec cpus-per-gpu
            delay-boot distribution error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node
            gpus-per-task gres gres-flags hint ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu
            network no-kill no-requeue open-mode output overcommit partition power profile qos requeue
            reservation runtime signal spread-job thread-spec threads-per-core tres-bind tres-per-task
            use-min-nodes wait wait-all-nodes wckey
        """.split()  # noqa: SIM905
    },
    "ARRAY_INX": "array",
    "MEM_PER_NODE": "mem",
    "REQ_SWITCH": "switches",
    "SEGMENT_SIZE": "segment",
    "TIMELIMIT": "time",
}
"""The option that each input variable stands for, after a prefix such as `SBATCH_`."""
