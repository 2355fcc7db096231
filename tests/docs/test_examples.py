import gzip
import importlib.util
import re
import struct
import subprocess
import tarfile

import pytest
import torch
from flyteidl.admin.task_pb2 import TaskSpec
from flytekit.clis.sdk_in_container.run import is_optional

from examples import digits
from flytekitplugins.torchelastic.spec.pod import NCCL_VARIABLES
from testing.harness.flyte import BIN, ROOT, register
from testing.programs.examples import write_images


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def pyflyte(*arguments):
    return subprocess.check_output([BIN / "pyflyte", *map(str, arguments)], cwd=ROOT, text=True)


def test_no_example_or_doc_types_an_input_in_the_way_that_a_remote_run_drops():
    signatures = [
        signature
        for file in [*ROOT.glob("examples/*.py"), *ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
        for signature in re.findall(
            r"@(?:task|workflow|dynamic)\b.*?\bdef (\w+\(.*?\))(?: ->|:)", file.read_text(), re.S
        )
    ]
    assert len(signatures) > 10
    assert [signature for signature in signatures if re.search(r"\| *None|None *\|", signature)] == []
    assert is_optional(digits.train.python_interface.inputs["data"])


@pytest.mark.slow
def test_digits_under_pyflyte_run():
    output = pyflyte("run", "examples/digits.py", "train")
    model, accuracy = re.search(r"model=(.*), accuracy=([\d.]+)", output).groups()
    assert float(accuracy) >= 0.97 and "epoch 15/15" in output
    digits.network(8).load_state_dict(torch.load(model, weights_only=True))


def test_digits_reads_idx_files_as_they_come_and_names_what_is_wrong(tmp_path):
    images = b"\0\0\x08\x03" + struct.pack(">3I", 2, 2, 2) + bytes(range(8))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(images[:-1])
    for name in ("train-images", "t10k-images"):
        assert digits.read_idx(tmp_path, name).tolist() == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    with pytest.raises(ValueError, match="cut short"):
        digits.read_idx(tmp_path, "train-labels")
    with pytest.raises(FileNotFoundError, match="t10k-labels"):
        digits.read_idx(tmp_path, "t10k-labels")


@needs("lightning")
@pytest.mark.slow
def test_lightning():
    assert float(pyflyte("run", "examples/lightning_digits.py", "train").split()[-1]) > 0.9


@needs("torch.distributed.fsdp._fully_shard")
@pytest.mark.slow
def test_fsdp2():
    output = pyflyte("run", "examples/fsdp2.py", "train_and_evaluate", "--steps", 40)
    assert float(output.split()[-1]) < 2


@needs("transformers")
@pytest.mark.long
def test_fine_tuning_a_public_language_model():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    output = pyflyte("run", "examples/language_model.py", "fine_tune", "--steps", 2)
    assert 1 < float(re.search(r"perplexity=([\d.]+)", output)[1]) < 1000


@needs("torchvision")
@pytest.mark.slow
def test_resnet(tmp_path):
    write_images(tmp_path)
    output = pyflyte(
        "run", "examples/resnet.py", "train", "--images", tmp_path, "--epochs", 5, "--side", 32, "--global_batch", 16
    )
    assert "epoch 5/5" in output and "accuracy=1.0" in output


@needs("flytekitplugins.kfmpi")
def test_the_template_suits_master_and_worker_tasks_and_horovod():
    from examples import other_tasks

    for task, kind in ((other_tasks.master_and_workers, "pytorch"), (other_tasks.horovod, "mpi")):
        template = register(task)
        (container,) = template.k8s_pod.pod_spec["containers"]
        assert template.type == kind
        assert template.k8s_pod.pod_spec["volumes"] == [
            {"name": "dshm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}}
        ]
        assert container["volumeMounts"] == [{"name": "dshm", "mountPath": "/dev/shm"}]
        assert container["env"] == [{"name": name, "value": "1"} for name in NCCL_VARIABLES]


@pytest.mark.slow
@pytest.mark.parametrize("fast", [False, True])
def test_pyflyte_package(tmp_path, fast):
    archive = tmp_path / "package.tgz"
    pyflyte(
        "--pkgs", "examples.templates", "package", "--image", "example/image:1", "--output", archive, *["--fast"] * fast
    )
    with tarfile.open(archive) as package:
        (member,) = [name for name in package.getnames() if name.endswith("completed_1.pb")]
        template = TaskSpec.FromString(package.extractfile(member).read()).template
    spec = template.k8s_pod.pod_spec
    assert (template.type, spec["terminationGracePeriodSeconds"]) == ("pytorch", 120)
    assert spec["containers"][0]["args"][0] == ("pyflyte-fast-execute" if fast else "pyflyte-execute")
