"""An empty Tencent Cloud account. Nothing in it is unique by name, and things in use can't be deleted."""

# The actions and their fields go by the API's names.
# ruff: noqa: N802, N803

import json

from tests.platforms.services.loopback import RefusalError
from tests.platforms.services.tencent import CLUSTER, Tencent

CREATE_S = 120
ZONES = ("ap-guangzhou-6", "ap-guangzhou-7")


class TencentAccount(Tencent):
    def __init__(self, clock):
        super().__init__(clock)
        self.things, self.cluster, self.endpoint = {}, None, None
        self.has_role, self.create_s, self.kubeconfig = True, CREATE_S, "dummy-kubeconfig"
        self.policies, self.routes = {}, []

    def contents(self):
        kinds = [key.partition("-")[0] for key in (*self.things, *self.machines)]
        others = [
            *["cluster"] * bool(self.cluster),
            *["endpoint"] * bool(self.endpoint),
            *["route"] * len(self.routes),
        ]
        return sorted([*kinds, *others, *(each["Name"] for each in self.pools.values())])

    def _add(self, prefix, noun, Tags, **fields):
        for value in (each for key, each in fields.items() if key.endswith("Id")):
            assert value in self.things, value
        key = f"{prefix}-{next(self._numbers)}"
        self.things[key] = {f"{noun}Id": key, "TagSet": Tags, **fields}
        return self.things[key]

    def _list(self, prefix, noun, offset, limit):
        found = [each for key, each in self.things.items() if key.startswith(f"{prefix}-")]
        return self._page(f"{noun}Set", found, int(offset), int(limit))

    def _delete(self, key):
        users = [
            *(each for other, each in self.things.items() if other != key),
            self.cluster,
            self.endpoint,
            self.pools,
        ]
        if f'"{key}"' in json.dumps(users):
            raise RefusalError("ResourceInUse", f"{key} is in use")
        del self.things[key]

    def GetRole(self, RoleName):
        if not self.has_role:
            raise RefusalError("InvalidParameter.RoleNotExist", f"{RoleName} does not exist")

    def DescribeZones(self):
        zones = [{"Zone": each, "ZoneState": "AVAILABLE"} for each in ZONES]
        return {"ZoneSet": [{"Zone": "ap-guangzhou-1", "ZoneState": "UNAVAILABLE"}, *zones]}

    def DescribeVersions(self):
        return {
            "VersionInstanceSet": [{"Name": "k8s", "Version": each} for each in ("1.9.1", "1.34.1", "1.30.0")]
        }

    def DescribeZoneInstanceConfigInfos(self, Filters):
        types = {
            "S5.LARGE8": ("SELL", 0.6),
            "SA5.LARGE8": ("SELL", 0.4),
            "SR1.LARGE8": ("SELL", 0.3),
            "S6.LARGE8": ("SOLD_OUT", 0.1),
        }
        offers = [
            {
                "Zone": ZONES[1],
                "InstanceType": name,
                "InstanceFamily": name.partition(".")[0],
                "Cpu": 4,
                "Memory": 8,
            }
            | {"Status": status, "Price": {"UnitPrice": price}}
            for name, (status, price) in types.items()
        ]
        return {"InstanceTypeQuotaSet": offers}

    def DescribeVpcs(self, Offset, Limit):
        assert isinstance(Limit, str)
        return self._list("vpc", "Vpc", Offset, Limit)

    def CreateVpc(self, **fields):
        self._add("vpc", "Vpc", **fields)

    def DeleteVpc(self, VpcId):
        self._delete(VpcId)

    def DescribeSubnets(self, Offset, Limit):
        return self._list("subnet", "Subnet", Offset, Limit)

    def CreateSubnet(self, **fields):
        assert fields["Zone"] in ZONES
        assert all(each.get("CidrBlock") != fields["CidrBlock"] for each in self.things.values())
        self._add("subnet", "Subnet", **fields)

    def DeleteSubnet(self, SubnetId):
        self._delete(SubnetId)

    def DescribeAddresses(self, Offset, Limit):
        return self._list("eip", "Address", Offset, Limit)

    def AllocateAddresses(self, Tags, AddressName, InternetMaxBandwidthOut):
        self._add(
            "eip", "Address", Tags, AddressName=AddressName, AddressIp="203.0.113.9", AddressStatus="UNBIND"
        )

    def ReleaseAddresses(self, AddressIds):
        self._delete(*AddressIds)

    def DescribeNatGateways(self, Offset, Limit):
        return self._list("nat", "NatGateway", Offset, Limit)

    def CreateNatGateway(self, PublicIpAddresses, **fields):
        (address,) = (
            key for key, each in self.things.items() if [each.get("AddressIp")] == PublicIpAddresses
        )
        self._add(
            "nat", "NatGateway", State="AVAILABLE", PublicIpAddressSet=[{"AddressId": address}], **fields
        )

    def DeleteNatGateway(self, NatGatewayId):
        self._delete(NatGatewayId)
        self.routes = []

    def DescribeRouteTables(self, Filters, Offset, Limit):
        return {
            "TotalCount": 1,
            "RouteTableSet": [{"RouteTableId": "rtb-1", "Main": True, "RouteSet": self.routes}],
        }

    def CreateRoutes(self, RouteTableId, Routes):
        self.routes += Routes

    def DescribeSecurityGroups(self, Offset, Limit):
        return self._list("sg", "SecurityGroup", Offset, Limit)

    def CreateSecurityGroupWithPolicies(self, Tags, GroupName, GroupDescription, SecurityGroupPolicySet):
        group = self._add(
            "sg", "SecurityGroup", Tags, SecurityGroupName=GroupName, SecurityGroupDesc=GroupDescription
        )
        self.ModifySecurityGroupPolicies(group["SecurityGroupId"], SecurityGroupPolicySet)

    def DescribeSecurityGroupPolicies(self, SecurityGroupId):
        return {"SecurityGroupPolicySet": self.policies[SecurityGroupId]}

    def ModifySecurityGroupPolicies(self, SecurityGroupId, SecurityGroupPolicySet):
        self.policies[SecurityGroupId] = SecurityGroupPolicySet

    def DeleteSecurityGroup(self, SecurityGroupId):
        self._delete(SecurityGroupId)

    def DescribeClusters(self, ClusterIds=None, Offset=0, Limit=20):
        if not self.cluster:
            return {"TotalCount": 0, "Clusters": []}
        found = dict(self.cluster)
        status = "Creating" if self.clock() < found.pop("ready_at") else "Running"
        return {"TotalCount": 1, "Clusters": [found | {"ClusterStatus": status}]}

    def CreateCluster(self, ClusterType, ClusterCIDRSettings, ClusterBasicSettings, ClusterAdvancedSettings):
        assert not self.cluster, "a second cluster"
        assert ClusterBasicSettings["VpcId"] in self.things
        kept = ("ClusterName", "ClusterVersion", "ClusterOs", "TagSpecification")
        self.cluster = {key: ClusterBasicSettings[key] for key in kept} | {
            "ClusterId": CLUSTER,
            "ClusterNetworkSettings": {
                "VpcId": ClusterBasicSettings["VpcId"],
                "ClusterCIDR": ClusterCIDRSettings["ClusterCIDR"],
            },
            "ready_at": self.clock() + self.create_s,
        }
        return {"ClusterId": CLUSTER}

    def DeleteCluster(self, InstanceDeleteMode):
        assert not self.pools
        self.cluster = self.endpoint = None

    def CreateClusterNodePool(self, AutoScalingGroupPara, LaunchConfigurePara, **fields):
        assert self.clock() >= self.cluster["ready_at"]
        group, launch = json.loads(AutoScalingGroupPara), json.loads(LaunchConfigurePara)
        assert {group["VpcId"], *group["SubnetIds"], *launch["SecurityGroupIds"]} <= self.things.keys()
        return super().CreateClusterNodePool(AutoScalingGroupPara, LaunchConfigurePara, **fields)

    def DescribeClusterEndpointStatus(self, IsExtranet):
        if not (self.endpoint and IsExtranet):
            return {"Status": "NotFound"}
        return {"Status": "Creating" if self.clock() < self.endpoint["ready_at"] else "Created"}

    def CreateClusterEndpoint(self, IsExtranet, SecurityGroup, ExtensiveParameters):
        assert self.machines, "only a cluster with nodes can have an endpoint"
        assert (self.endpoint, SecurityGroup in self.things) == (None, True)
        self.endpoint = {"group": SecurityGroup, "ready_at": self.clock() + self.create_s}

    def DeleteClusterEndpoint(self, IsExtranet):
        self.endpoint = None

    def DescribeClusterKubeconfig(self, IsExtranet):
        assert IsExtranet
        return {"Kubeconfig": self.kubeconfig}
