import copy

from flytekit import PodTemplate
from hypothesis import given
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec

from flytekitplugins.torchelastic import Elastic
from flytekitplugins.torchelastic.spec import pod
from tests.harness import strategies


@given(strategies.configs, strategies.bases())
def test_completing_a_base_keeps_all_that_it_had_and_adds_what_it_lacked(config, base):
    before = copy.deepcopy(base)
    result = config.pod_template(base)
    assert base == before
    assert config.pod_template(result) == result
    primary, *sidecars = result.pod_spec.containers
    assert primary.name == result.primary_container_name
    assert sidecars == [each for each in base.pod_spec.containers if each.name != base.primary_container_name]
    assert result.labels == base.labels
    volumes = [volume.name for volume in result.pod_spec.volumes]
    assert len(set(volumes)) == len(volumes)
    assert result.pod_spec.volumes[: len(base.pod_spec.volumes)] == base.pod_spec.volumes
    assert [mount.mount_path for mount in primary.volume_mounts].count(config.dshm_mount_path) == 1
    assert {mount.name for mount in primary.volume_mounts} <= set(volumes)
    names = [variable.name for variable in primary.env or []]
    assert len(set(names)) == len(names)
    assert pod.variables(base).items() <= pod.variables(result).items()


def test_a_base_that_names_one_nccl_variable_gets_the_other_with_its_value():
    container = V1Container(name="primary", env=[V1EnvVar(name="NCCL_ASYNC_ERROR_HANDLING", value="2")])
    result = Elastic().pod_template(PodTemplate(V1PodSpec(containers=[container])))
    assert pod.variables(result) == dict.fromkeys(pod.NCCL_VARIABLES, "2")
    assert result.primary_container_name == "primary"


def test_a_base_that_chose_no_name_gets_the_configs():
    assert Elastic().pod_template(PodTemplate()).primary_container_name == "pytorch"
    assert Elastic().pod_template(PodTemplate(primary_container_name="mine")).pod_spec.containers[0].name == "mine"
