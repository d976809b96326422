"""`tkgi`, `helm` and `kubectl`, by the name that this file is run under.

Their state is the file in $STAND_IN_STATE.
The flags and the output of `tkgi` are those in TKGI 1.20's CLI reference and guides.
"""

import json
import os
import sys


def read(path):
    with open(path) as file:
        return file.read()


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


STATE = os.environ["STAND_IN_STATE"]
state = json.loads(read(STATE))
program, command = os.path.basename(sys.argv[0]), sys.argv[1]


def flags(*valued, switches=(), words=1):
    # The tests start this some hundred times, and few of the calls have flags.
    import argparse

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs=words)
    for name in valued:
        parser.add_argument(f"--{name}")
    for name in switches:
        parser.add_argument(f"--{name}", action="store_true", required=True)
    return parser.parse_args(sys.argv[2:])


def change_cluster(action, given, **fields):
    pools = {}
    if given.compute_profile:
        profile = state["profiles"][given.compute_profile]["parameters"]["cluster_customization"]
        pools = {each["name"]: each["instances"] for each in profile["node_pools"]}
        assert given.node_pool_instances == ",".join(f"{name}:{count}" for name, count in pools.items())
    extension = json.loads(read(given.config_file))
    groups = {"master", *(f"worker-{name}" for name in pools or ())} | ({"worker"} if not pools else set())
    assert {group["name"] for group in extension["instance_groups"]} <= groups
    workers = sum(pools.values()) if pools else int(given.num_nodes)
    state["cluster"] = (state["cluster"] or {}) | fields
    state["cluster"] |= {"action": action, "state": "in progress", "looks": 0, "workers": workers}
    state["cluster"] |= {
        "profile": given.compute_profile or "",
        "extension": extension,
        "tags": given.tags or "",
    }
    assert all(
        each.partition(":")[2].isalnum() and len(each.partition(":")[2]) <= 80
        for each in filter(None, (given.tags or "").split(","))
    )


def show_cluster(cluster):
    cluster["looks"] += 1
    if cluster["state"] == "in progress" and cluster["looks"] > 1:
        cluster["state"] = state["ending"]
        if (cluster["action"], cluster["state"]) == ("DELETE", "succeeded"):
            state["cluster"] = None
            cluster["state"] = "in progress"
    descriptions = {"in progress": "Instance update in progress", "failed": "No host has a free card"}
    rows = {
        "TKGI Version": state["version"],
        "Name": cluster["name"],
        "Plan Name": cluster["plan"],
        "Last Action": cluster["action"],
        "Last Action State": cluster["state"],
        "Last Action Description": descriptions.get(cluster["state"], "Instance provisioning completed"),
        "Kubernetes Master Host": cluster["hostname"],
        "Worker Nodes": cluster["workers"],
        "Kubernetes Master IP(s)": "192.0.2.10",
        "UUID": cluster.get("uuid", "00000000-0000-0000-0000-000000000001"),
        "Tags": cluster.get("tags", ""),
        "Network Profile Name": cluster.get("network") or "",
        "Compute Profile Name": cluster["profile"],
        "NSX Policy": "true",
    }
    print("", *(f"{key + ':':<26}{value}" for key, value in rows.items()), sep="\n")


def tkgi():
    sizes = ("compute-profile", "node-pool-instances", "num-nodes", "config-file", "tags")
    if command == "--version":
        print(f"\nTKGI CLI Version: {state['version']}")
    elif command == "clusters":
        print(
            json.dumps(
                [{"name": "other"}, *([{"name": state["cluster"]["name"]}] if state["cluster"] else [])]
            )
        )
    elif command == "cluster":
        show_cluster(state["cluster"])
    elif command == "compute-profiles":
        print(
            "Name  Description",
            *(f"{name}  {each['description']}" for name, each in state["profiles"].items()),
            sep="\n",
        )
    elif command == "compute-profile" and "--json" in sys.argv:
        print(json.dumps(state["profiles"][sys.argv[2]]))
    elif command == "compute-profile":
        print(f"Name: {sys.argv[2]}\nParameters:\n  Cluster Customization:")
        print("    Control Plane:\n      Name:\n      Instances: 3")
        for pool in state["profiles"][sys.argv[2]]["parameters"]["cluster_customization"]["node_pools"]:
            print(f"    Node Pool:\n      Name: {pool['name']}\n      Instances: {pool['instances']}")
    elif command == "create-compute-profile":
        profile = json.loads(read(flags().words[0]))
        assert profile["name"] not in state["profiles"]
        state["profiles"][profile["name"]] = profile
    elif command == "create-cluster":
        given = flags("external-hostname", "plan", "network-profile", *sizes, switches=["non-interactive"])
        assert not state["cluster"]
        change_cluster(
            "CREATE",
            given,
            name=given.words[0],
            plan=given.plan,
            hostname=given.external_hostname,
            network=given.network_profile,
        )
    elif command == "update-cluster":
        change_cluster("UPDATE", flags(*sizes, switches=["non-interactive"]))
    elif command == "delete-cluster":
        assert flags(switches=["non-interactive"]).words == [state["cluster"]["name"]]
        assert state["cluster"]["state"] != "in progress"
        state["cluster"] |= {"action": "DELETE", "state": "in progress", "looks": 0}
    elif command == "delete-compute-profile":
        (name,) = flags(switches=["non-interactive"]).words
        assert name != (state["cluster"] or {}).get("profile")
        del state["profiles"][name]
    else:
        assert command == "get-credentials"
        write(os.environ["KUBECONFIG"], state.get("credentials", "dummy-kube-token"))
        state["kubeconfig"] = os.environ["KUBECONFIG"]


def helm():
    assert read(os.environ["KUBECONFIG"]) == state.get("credentials", "dummy-kube-token")
    assert sys.argv[sys.argv.index("--kube-context") + 1] == state["cluster"]["name"]
    release = state["release"]
    if command == "list":
        print(
            json.dumps(
                [{key: release[key] for key in ("name", "namespace", "chart", "status")}] if release else []
            )
        )
        return
    import yaml

    if command == "get":
        print(json.dumps(yaml.safe_load(release["values"])))
        return
    valued = ("repo", "version", "namespace", "values", "timeout", "kube-context")
    given = flags(*valued, switches=["install", "create-namespace", "wait"], words=2)
    name, values = given.words[0], read(given.values)
    state["release"] = {
        "name": name,
        "namespace": given.namespace,
        "chart": f"{os.path.basename(given.words[1])}-{given.version}",
        "status": "deployed",
        "values": values,
    }


def kubectl():
    if sys.argv[1:3] == ["get", "nodes"]:
        nodes = [{"metadata": {"name": name, "labels": labels}} for name, labels in state["nodes"].items()]
        print(json.dumps({"items": nodes}))
        return
    if command == "get":
        import yaml

        if "applied" not in state:
            sys.exit("Error from server (NotFound)")
        print(json.dumps(yaml.safe_load(state["applied"])["items"][-1]))
        return
    state["applied"] = read(flags("filename", "context", switches=["server-side"], words="*").filename)


faults = state["faults"].get(command) or [None]
fault = faults.pop(0)
if fault in (None, "drop"):
    {"tkgi": tkgi, "helm": helm, "kubectl": kubectl}[program]()
    state["calls"].append(command)
write(STATE, json.dumps(state))
if fault:
    sys.exit(
        "Error: net/http: request canceled (Client.Timeout exceeded)"
        if fault in ("drop", "lose")
        else f"Error: {fault}"
    )
