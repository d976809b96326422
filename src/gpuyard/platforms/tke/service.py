"""TKE's API, with the parts of Tencent's other APIs that its nodes need, through Tencent's SDK."""

import configparser
import re
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import BusyError, NoAnswerError, NoCapacityError, ServiceError, needing_extra
from gpuyard.platforms.retries import REQUEST_TIMEOUT_S, RetryPolicy
from gpuyard.spec.tke import Tke

TO_BE_MADE = "(new)"
"""It stands for the id of something that a plan is still to make."""
DEFAULT_SYSTEM = "tlinux3.1x86_64"

_PAGE = 100
_BUSY = ("RequestLimitExceeded", "ResourceInUse", "ResourceUnavailable.NodePoolStateNotNormal")
# InternalError's sub-codes also stand for plain mistakes, such as a wrong cluster id.
_NO_ANSWER = ("ClientNetworkError", "ServerNetworkError", "InternalError", "InternalError.UnexpectedInternal")
_NO_CAPACITY = re.compile("ResourceInsufficient|ResourcesSoldOut")
_PAGED_BY_TEXT = ("DescribeVpcs", "DescribeSubnets", "DescribeSecurityGroups", "DescribeRouteTables")
# The actions that are not in TKE's API of 2018, by product and version.
_OTHER_APIS = {
    ("tke", "2022-05-01"): ("DescribeGPUInfo",),
    ("cam", "2019-01-16"): ("GetRole",),
    ("cvm", "2017-03-12"): (
        *("DescribeInstances", "ModifyInstancesAttribute", "DescribeAccountQuota"),
        *("DescribeZones", "DescribeZoneInstanceConfigInfos"),
    ),
    ("vpc", "2017-03-12"): (
        *("DescribeVpcs", "CreateVpc", "DeleteVpc", "DescribeSubnets", "CreateSubnet", "DeleteSubnet"),
        *(
            "DescribeAddresses",
            "AllocateAddresses",
            "ReleaseAddresses",
            "DescribeRouteTables",
            "CreateRoutes",
        ),
        *("DescribeNatGateways", "CreateNatGateway", "DeleteNatGateway"),
        *("DescribeSecurityGroups", "CreateSecurityGroupWithPolicies", "DeleteSecurityGroup"),
        *("DescribeSecurityGroupPolicies", "ModifySecurityGroupPolicies"),
    ),
    ("as", "2018-04-19"): (
        "DescribeLaunchConfigurations",
        "DescribeAutoScalingGroups",
        "DescribeAutoScalingActivities",
        "RemoveInstances",
    ),
}


class Service:
    def __init__(self, tke: Tke, retries: RetryPolicy) -> None:
        with needing_extra("tencent"):
            from tencentcloud.common.common_client import CommonClient
            from tencentcloud.common.credential import DefaultCredentialProvider
            from tencentcloud.common.exception import TencentCloudSDKException
            from tencentcloud.common.profile.client_profile import ClientProfile
            from tencentcloud.common.profile.http_profile import HttpProfile
            from tencentcloud.tke.v20180525.tke_client import TkeClient
        try:
            self._credential = DefaultCredentialProvider().get_credential()
        except (TencentCloudSDKException, OSError, AttributeError, UnicodeError, configparser.Error):
            # Its own message can quote the file's lines.
            raise GpuyardError(
                "there are no Tencent Cloud credentials that can be read; set TENCENTCLOUD_SECRET_ID and "
                "TENCENTCLOUD_SECRET_KEY, or write ~/.tencentcloud/credentials"
            ) from None
        parts = urlsplit(tke.endpoint or "https://")

        def profile(product: str) -> object:
            host = re.sub(r"^tke\.", f"{product}.", parts.netloc) or None
            http = HttpProfile(protocol=parts.scheme, endpoint=host, reqTimeout=REQUEST_TIMEOUT_S)
            # No retryer: the SDK's own keeps its first error, and sends a request again after it succeeded.
            return ClientProfile(httpProfile=http, language="en-US")

        self._client = TkeClient(self._credential, tke.region, profile("tke"))
        self._other_clients = {
            action: CommonClient(product, version, self._credential, tke.region, profile(product))
            for (product, version), actions in _OTHER_APIS.items()
            for action in actions
        }
        self._sdk_error = TencentCloudSDKException
        self.cluster_id = {"ClusterId": tke.cluster}
        self._has_cluster = tke.cluster != TO_BE_MADE
        self.retries = retries
        self.scope = f"tke {tke.region} {tke.cluster}"

    def send(self, action: str, request: Mapping[str, object]) -> Json:
        """Send a request once, without retries."""
        client = self._other_clients.get(action, self._client)
        try:
            response: Json = client.call_json(action, dict(request))["Response"]
        except self._sdk_error as error:
            raise self._error(action, error.code, str(error.message), error.requestId) from error
        except (OSError, ValueError, KeyError) as error:
            raise NoAnswerError(f"{action} got no whole answer from TKE") from error
        # The SDK overlooks an error whose content type names a charset.
        if failure := response.get("Error"):
            raise self._error(action, failure["Code"], failure["Message"], response.get("RequestId"))
        return response

    def _error(self, action: str, code: str, message: str, request_id: str | None) -> ServiceError:
        for secret in filter(None, self._credential.get_credential_info()):
            message = message.replace(secret, "***")
        kind = BusyError if code.startswith(_BUSY) else NoAnswerError if code in _NO_ANSWER else ServiceError
        # TKE passes on CVM's code in its message.
        kind = NoCapacityError if _NO_CAPACITY.search(code + message) else kind
        return kind(f"{action}: {code}: {message[:500]}" + (f" (request {request_id})" if request_id else ""))

    def call(self, action: str, **request: object) -> Json:
        """Send a request that is safe to repeat, with retries."""
        return self.retries.call(partial(self.send, action, request))

    def call_cluster(self, action: str, **request: object) -> Json:
        return self.call(action, **self.cluster_id, **request) if self._has_cluster else {}

    def list_all(self, action: str, key: str, **request: object) -> list[Json]:
        items: list[Json] = []
        number = str if action in _PAGED_BY_TEXT else int
        while self._has_cluster or "ClusterId" not in request:
            page = self.call(action, Offset=number(len(items)), Limit=number(_PAGE), **request)
            items += page.get(key) or ()
            if not page.get(key) or len(items) >= page["TotalCount"]:
                break
        return items

    def cluster(self) -> Json | None:
        if not self._has_cluster:
            return {"ClusterVersion": "", "ClusterOs": DEFAULT_SYSTEM}
        found = self.call("DescribeClusters", ClusterIds=list(self.cluster_id.values())).get("Clusters")
        return found[0] if found else None

    def node_pools(self) -> list[Json]:
        pools = self.call_cluster("DescribeClusterNodePools").get("NodePoolSet") or ()
        return [pool for pool in pools if pool["LifeState"] != "deleted"]

    def workers(self, **request: object) -> dict[str, Json]:
        found = self.list_all("DescribeClusterInstances", "InstanceSet", **self.cluster_id, **request)
        return {each["InstanceId"]: each for each in found}

    def worker(self, instance: str) -> Json | None:
        return self.workers(InstanceIds=[instance]).get(instance)

    def instances_named(self, part: str) -> list[Json]:
        """Find instances in the cluster's VPC by a part of their name, whether or not they have joined."""
        return self.list_all(
            "DescribeExistedInstances", "ExistedInstanceSet", VagueInstanceName=part, **self.cluster_id
        )

    def instances(self, ids: list[str]) -> dict[str, Json]:
        """Read whether these instances could join the cluster."""
        return self._by_id("DescribeExistedInstances", "ExistedInstanceSet", ids)

    def machines(self, ids: list[str]) -> dict[str, Json]:
        """Read these instances' disks, networks and other settings."""
        return self._by_id("DescribeInstances", "InstanceSet", ids)

    def scaling_of(self, pool: Json) -> tuple[Json, Json]:
        """Read a node pool's launch configuration and scaling group, which hold most of its settings."""
        launch = self.call(
            "DescribeLaunchConfigurations", LaunchConfigurationIds=[pool["LaunchConfigurationId"]]
        )
        group = self.call("DescribeAutoScalingGroups", AutoScalingGroupIds=[pool["AutoscalingGroupId"]])
        if not (launch.get("LaunchConfigurationSet") and group.get("AutoScalingGroupSet")):
            raise RefusedError("its scaling group or launch configuration is missing; see TKE's console")
        return launch["LaunchConfigurationSet"][0], group["AutoScalingGroupSet"][0]

    def members(self, pool: Json) -> dict[str, Json]:
        return self.workers(Filters=[{"Name": "nodepool-id", "Values": [pool["NodePoolId"]]}])

    def _by_id(self, action: str, key: str, ids: list[str]) -> dict[str, Json]:
        pages = (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))
        found = (self.list_all(action, key, InstanceIds=page) for page in pages)
        return {each["InstanceId"]: each for page in found for each in page}


def labels_of(settings: Json | None) -> dict[str, str]:
    return {each["Name"]: each["Value"] for each in (settings or {}).get("Labels") or ()}
