"""TKE. Every request and answer has to survive a round trip through the SDK's own models."""

# The actions and their fields go by the API's names.
# ruff: noqa: N802, N803

import json
from itertools import count

from tencentcloud.autoscaling.v20180419 import models as scaling_models
from tencentcloud.cvm.v20170312 import models as cvm_models
from tencentcloud.tke.v20180525 import models
from tencentcloud.tke.v20220501 import models as newer_models
from tencentcloud.vpc.v20170312 import models as vpc_models

from tests.platforms.services.loopback import RefusalError, Service

CLUSTER = "cls-1a2b3c4d"
INSTALL_S = 25 * 60
PAGE = 2

_MODELS = {
    ("tke", "2018-05-25"): models,
    ("tke", "2022-05-01"): newer_models,
    ("cvm", "2017-03-12"): cvm_models,
    ("as", "2018-04-19"): scaling_models,
    ("vpc", "2017-03-12"): vpc_models,
    # Its SDK is not installed, and gpuyard reads only the error.
    ("cam", "2019-01-16"): None,
}
_INNER = {
    "RunInstancePara": cvm_models.RunInstancesRequest,
    "AutoScalingGroupPara": scaling_models.CreateAutoScalingGroupRequest,
    "LaunchConfigurePara": scaling_models.CreateLaunchConfigurationRequest,
}
_UNSET = {"Driver": {"Name": "", "Version": ""}, "CustomDriver": {"Address": ""}, "MIGEnable": False}


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def assert_fits(model, value):
    """The models drop the fields that they don't know."""
    made = model()
    made.from_json_string(json.dumps(value))
    assert _without_nulls(json.loads(made.to_json_string())) == _without_nulls(value)
    for key in value.keys() & _INNER.keys():
        assert_fits(_INNER[key], json.loads(value[key]))


class Tencent(Service):
    THROTTLE = ("RequestLimitExceeded.UinLimitExceeded", "Too many requests")

    def __init__(self, clock):
        super().__init__(clock)
        self.cluster = {"ClusterId": CLUSTER, "ClusterVersion": "1.30.0", "ClusterOs": "tlinux3.1x86_64"}
        self.cluster["ClusterStatus"] = "Running"
        self.offers = [
            {"Driver": "470", "CUDA": "11.4.3", "CUDNN": "8.2.4"},
            {"Driver": "535.161.07", "CUDA": "12.2.2"},
        ]
        self.pools, self.machines, self.tokens = {}, {}, {}
        self.adding = {}
        """For an instance, "fail", or "time out" and then succeed."""
        self.broken = set()
        self.sold_out = set()
        """Zones and subnets."""
        self.quota = {}
        self.lag_s = 0
        self.install_s = 60
        self.content_type = "application/json"
        self._numbers, self._addresses = count(1), count(1)

    def add_machine(self, instance=None, **fields):
        instance = instance or f"ins-new{next(self._numbers)}"
        self.machines[instance] = {"InstanceName": instance, "Usable": True, "listed_at": 0, **fields}
        return instance

    def _join(self, instance, settings, pool=""):
        node = {
            "InstanceAdvancedSettings": {"GPUArgs": _UNSET} | settings,
            "NodePoolId": pool,
            "LanIP": self.address_in(pool),
        }
        self.machines[instance] |= {"AlreadyInCluster": CLUSTER, "node": node, "joined_at": self.clock()}

    def address_in(self, pool):
        return f"10.0.0.{next(self._addresses)}"

    def members(self, pool):
        return [key for key, each in self.machines.items() if each.get("node", {}).get("NodePoolId") == pool]

    def route(self, request):
        action = request.headers["X-TC-Action"]
        version, product = request.headers["X-TC-Version"], request.headers["Authorization"].split("/")[2]
        module = _MODELS[product, version]
        assert request.headers["X-TC-Language"] == "en-US"
        if module:
            assert_fits(getattr(module, f"{action}Request"), request.body)

        def call():
            if "Credential=dummy-id/" not in request.headers["Authorization"]:
                key = request.headers["Authorization"].partition("=")[2].partition("/")[0]
                raise RefusalError("AuthFailure.SecretIdNotFound", f"The SecretId {key} is not found")
            assert request.body.pop("ClusterId", CLUSTER) == CLUSTER
            answer = getattr(self, action)(**request.body) or {}
            if module:
                assert_fits(getattr(module, f"{action}Response"), answer)
            return answer

        return action, call

    def success(self, answer):
        return 200, {"Response": {**answer, "RequestId": "request-1"}}, {"Content-Type": self.content_type}

    def failure(self, code, message):
        return self.success({"Error": {"Code": code, "Message": message}})

    def _page(self, key, items, offset, limit):
        assert limit <= 100
        return {key: items[offset : offset + min(limit, PAGE)], "TotalCount": len(items)}

    def _listed(self, things):
        return {key: each for key, each in things.items() if each["listed_at"] <= self.clock()}

    def DescribeClusters(self, ClusterIds):
        return {"Clusters": [self.cluster] * (ClusterIds == [CLUSTER])}

    def DescribeOSImages(self):
        names = ("tlinux3.1x86_64", "centos7.2x86_64")
        return {"OSImageSeriesSet": [{"OsName": name, "ImageId": f"img-{name[:6]}"} for name in names]}

    def DescribeGPUInfo(self, InstanceType, OsName):
        return {"GPUParams": self.offers}

    def DescribeClusterNodePools(self):
        return {"NodePoolSet": [_public(each) for each in self._listed(self.pools).values()]}

    def DescribeExistedInstances(self, Offset, Limit, InstanceIds=None, VagueInstanceName=""):
        found = [
            {"InstanceId": key, **_public(each)}
            for key, each in self._listed(self.machines).items()
            if VagueInstanceName in each["InstanceName"] and key in (InstanceIds or [key])
        ]
        return self._page("ExistedInstanceSet", found, Offset, Limit)

    def DescribeClusterInstances(self, Offset, Limit, InstanceIds=None, Filters=()):
        found = []
        for key, each in self._listed(self.machines).items():
            if (
                "node" in each
                and key in (InstanceIds or [key])
                and all(key in self.members(*f["Values"]) for f in Filters)
            ):
                is_over = self.clock() >= each["joined_at"] + self.install_s
                state = "initializing" if not is_over else "failed" if key in self.broken else "running"
                reason = "the driver did not build" if state == "failed" else "=Ready:True"
                found.append(
                    {"InstanceId": key, "InstanceState": state, "FailedReason": reason, **each["node"]}
                )
        return self._page("InstanceSet", found, Offset, Limit)

    def CreateClusterNodePool(
        self, AutoScalingGroupPara, LaunchConfigurePara, InstanceAdvancedSettings, **fields
    ):
        group, pool = json.loads(AutoScalingGroupPara), f"np-{next(self._numbers)}"
        launch = json.loads(LaunchConfigurePara)
        assert (launch["InstanceChargeType"] == "SPOTPAID") == ("InstanceMarketOptions" in launch)
        self.pools[pool] = {
            "NodePoolId": pool,
            "LifeState": "normal",
            "DesiredNodesNum": group["DesiredCapacity"],
            "GPUArgs": _UNSET | InstanceAdvancedSettings.get("GPUArgs", {}),
            "LaunchConfigurationId": f"asc-{pool}",
            "AutoscalingGroupId": f"asg-{pool}",
            "NodePoolOs": self.cluster["ClusterOs"],
            "launch": launch,
            "group": {"VpcId": group["VpcId"], "SubnetIdSet": group["SubnetIds"]},
            "activities": [],
            "listed_at": self.clock() + self.lag_s,
        }
        self.ModifyClusterNodePool(pool, MinNodesNum=group["MinSize"], MaxNodesNum=group["MaxSize"], **fields)
        self.ModifyNodePoolDesiredCapacityAboutAsg(pool, group["DesiredCapacity"])
        return {"NodePoolId": pool}

    def ModifyClusterNodePool(self, NodePoolId, EnableAutoscale=None, **fields):
        if EnableAutoscale is not None:
            fields["AutoscalingGroupStatus"] = "enabled" if EnableAutoscale else "disabled"
        pool = self.pools[NodePoolId] | fields
        if not pool["MinNodesNum"] <= pool["DesiredNodesNum"] <= pool["MaxNodesNum"]:
            raise RefusalError("FailedOperation.AsCommon", "the size is out of bounds")
        self.pools[NodePoolId] = pool

    def ModifyNodePoolDesiredCapacityAboutAsg(self, NodePoolId, DesiredCapacity):
        self.ModifyClusterNodePool(NodePoolId, DesiredNodesNum=DesiredCapacity)
        for instance in self.members(NodePoolId)[DesiredCapacity:]:
            del self.machines[instance]
        pool = self.pools[NodePoolId]
        if set(pool["group"]["SubnetIdSet"]) <= self.sold_out:
            number = len(pool["activities"])
            failure = {"StatusCode": "FAILED", "StatusMessage": "The instance type is sold out"}
            pool["activities"].append(
                {"ActivityId": f"asa-{number}", "StartTime": f"2027-01-1{number}", **failure}
            )
            return
        while len(self.members(NodePoolId)) < DesiredCapacity:
            self._join(self.add_machine(InstanceType=pool["launch"]["InstanceType"]), {}, NodePoolId)

    def DescribeLaunchConfigurations(self, LaunchConfigurationIds):
        return {"LaunchConfigurationSet": [self.pools[each[4:]]["launch"] for each in LaunchConfigurationIds]}

    def DescribeAutoScalingGroups(self, AutoScalingGroupIds):
        return {"AutoScalingGroupSet": [self.pools[each[4:]]["group"] for each in AutoScalingGroupIds]}

    def DescribeAutoScalingActivities(self, Filters):
        return {"ActivitySet": self.pools[Filters[0]["Values"][0][4:]]["activities"]}

    def RemoveInstances(self, AutoScalingGroupId, InstanceIds):
        pool = AutoScalingGroupId[4:]
        self.ModifyClusterNodePool(
            pool, DesiredNodesNum=self.pools[pool]["DesiredNodesNum"] - len(InstanceIds)
        )
        for instance in InstanceIds:
            del self.machines[instance]

    def DescribeSubnets(self, SubnetIds):
        return {"SubnetSet": [{"SubnetId": each, "Zone": f"ap-guangzhou-{each[-1]}"} for each in SubnetIds]}

    def DescribeAccountQuota(self):
        rows = [{"Zone": zone, "RemainingQuota": left} for zone, left in self.quota.items()]
        return {"AccountQuotaOverview": {"AccountQuota": {"PostPaidQuotaSet": rows}}}

    def DescribeInstances(self, InstanceIds, Offset, Limit):
        found = [
            {"InstanceId": key, "Placement": {"Zone": "ap-guangzhou-6"}, **each.get("run", {})}
            | {name: each[name] for name in ("InstanceName", "InstanceType")}
            for key, each in self._listed(self.machines).items()
            if key in InstanceIds
        ]
        return self._page("InstanceSet", found, Offset, Limit)

    def ModifyInstancesAttribute(self, InstanceIds, InstanceName):
        for instance in InstanceIds:
            self.machines[instance]["InstanceName"] = InstanceName

    def DeleteClusterNodePool(self, NodePoolIds, KeepInstance):
        for pool in NodePoolIds:
            del self.pools[pool]
            for instance in () if KeepInstance else self.members(pool):
                del self.machines[instance]

    def CreateClusterInstances(self, RunInstancePara, InstanceAdvancedSettings):
        run = json.loads(RunInstancePara)
        if run["ClientToken"] not in self.tokens:
            if run["Placement"]["Zone"] in self.sold_out:
                raise RefusalError("FailedOperation.CvmCommon", "ResourceInsufficient.SpecifiedInstanceType")
            fields = {key: run[key] for key in ("InstanceName", "InstanceType")}
            fields["run"] = {key: run[key] for key in run.keys() - {"ClientToken", "InstanceCount"}}
            instance = self.add_machine(
                **fields, zone=run["Placement"]["Zone"], listed_at=self.clock() + self.lag_s
            )
            self._join(instance, InstanceAdvancedSettings)
            self.tokens[run["ClientToken"]] = instance
        return {"InstanceIdSet": [self.tokens[run["ClientToken"]]]}

    def AddExistedInstances(self, InstanceIds, InstanceAdvancedSettings, ImageId=None, **_):
        answer = {
            "SuccInstanceIds": [],
            "FailedInstanceIds": [],
            "TimeoutInstanceIds": [],
            "FailedReasons": [],
        }
        for instance in InstanceIds:
            if self.adding.get(instance) == "fail":
                answer["FailedInstanceIds"].append(instance)
                answer["FailedReasons"].append("its disk is too small")
                continue
            self._join(instance, InstanceAdvancedSettings)
            self.machines[instance]["run"] = {"ImageId": ImageId}
            self.machines[instance]["reinstalls"] = self.machines[instance].get("reinstalls", 0) + 1
            answer["TimeoutInstanceIds" if instance in self.adding else "SuccInstanceIds"].append(instance)
        return answer

    def DeleteClusterInstances(self, InstanceIds, InstanceDeleteMode):
        for instance in InstanceIds:
            machine = self.machines.pop(instance)
            if InstanceDeleteMode == "retain":
                self.add_machine(instance, InstanceType=machine["InstanceType"])
        return {"SuccInstanceIds": InstanceIds}


def _public(thing):
    return {key: value for key, value in thing.items() if key[0].isupper()}
