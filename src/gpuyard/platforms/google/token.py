"""The credential plugin of a GKE kubeconfig. It prints a new token from Google's default credentials."""

import json
import sys

from gpuyard.common.errors import GpuyardError
from gpuyard.platforms.google.service import SIGN_IN, credentials, sdk

API_VERSION = "client.authentication.k8s.io/v1beta1"


def main() -> None:
    try:
        account = credentials()
    except GpuyardError as error:
        sys.exit(f"gpuyard: {error}")
    try:
        account.refresh(sdk("auth.transport.requests").Request())
    except sdk("auth.exceptions").GoogleAuthError:
        sys.exit(f"gpuyard: Google gave no token for the cluster; {SIGN_IN}")
    status = {"token": account.token}
    if account.expiry:
        status["expirationTimestamp"] = f"{account.expiry:%Y-%m-%dT%H:%M:%SZ}"
    print(json.dumps({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status}))


if __name__ == "__main__":
    main()
