"""The Secrets and claims that several pods share."""

import asyncio
from unittest.mock import AsyncMock, call

from gpuyard.runners.kubernetes.pods.shared_objects import SharedObjects


def test_an_object_is_deleted_once_after_its_last_pod_even_if_that_is_removed_twice():
    objects = SharedObjects(api := AsyncMock(), "/secrets", "server")
    for pod in ("first", "last"):
        objects.adopt("secret", pod)
    asyncio.run(objects.release("secret", "first"))
    assert not api.delete.call_args_list
    for _ in range(2):
        asyncio.run(objects.release("secret", "last"))
    assert api.delete.call_args_list == [call("/secrets/secret")]
