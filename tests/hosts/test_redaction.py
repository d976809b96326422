"""What a survey keeps of containerd's config."""

import tomllib

from gpuyard.hosts.survey.redaction import containerd_config

CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "mirror.example/pause:3.10"
restrict_oom_score_adj = true
disable_apparmor = true
pinned_images = { sandbox = "mirror.example/pause:3.10" }
registry.configs."mirror.example".auth.password = "secret"
"""


def test_the_settings_that_forming_a_cluster_reads_are_kept_and_passwords_are_not():
    given, kept = (
        tomllib.loads(text)["plugins"]["io.containerd.grpc.v1.cri"]
        for text in (CONFIG, containerd_config(CONFIG))
    )
    assert kept == given | {"registry": {}}
