"""Each framework's correct script passes with every parameter compared, and its faulty twin fails."""

import json

import pytest
from verdicts import check_script

import samegrad
from support import ROOT

SCRIPT = ROOT / "tests" / "check" / "scripts" / "frameworks.py"
WITH_TORCH_ALONE = {"fsdp1": 0, "fsdp1 original": 0, "fsdp1 original clips_its_shard": 1, "meta": 0, "meta summed": 1}
WITH_OTHER_PACKAGES = {
    **{"zero 1": 0, "zero 2 bf16": 0, "zero 3": 0, "zero 3 summed": 1, "zero 2 scales_rate": 1},
    **{"fabric": 0, "lightning": 0, "lightning summed": 1, "trl bf16": 0, "trl mean_of_means": 1},
}
CAUSES = {"fsdp1 original clips_its_shard": "norm of its own shard", "meta summed": "The loss is summed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "status"),
    [
        *WITH_TORCH_ALONE.items(),
        *(pytest.param(*case, marks=pytest.mark.compat) for case in WITH_OTHER_PACKAGES.items()),
    ],
)
def test_the_verdict(args, status, folder):
    report = check_script(SCRIPT, args, device="cpu", steps=1 if WITH_TORCH_ALONE.get(args) else None)
    assert report.exit_status == status, report
    assert status or (report.runs[0].step >= 3 and not report.to_dict()["runs"][0]["unchecked"]), report
    assert args not in CAUSES or CAUSES[args] in report.runs[0].guesses[0].cause, report
    assert not list(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("version", "wrapper"), [(1, "FullyShardedDataParallel"), (2, "FSDPSequential")])
def test_accelerate_launch_with_fsdp_in_its_configuration_shards_on_the_cpu(version, wrapper, folder):
    fsdp = {"fsdp_version": version, "fsdp_reshard_after_forward": "FULL_SHARD" if version == 1 else True}
    fsdp |= {"fsdp_auto_wrap_policy": "NO_WRAP", "fsdp_cpu_ram_efficient_loading": False}
    settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "fsdp_config": fsdp}
    (folder / "fsdp.json").write_text(json.dumps(settings))
    words = ["launch", "--config_file", "fsdp.json", "--num_processes", 2, SCRIPT, "accelerate", wrapper]
    samegrad.check_script("accelerate", words, device="cpu").assert_ok()


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_weights_that_were_never_initialised_are_named():
    report = samegrad.check_script(SCRIPT, "meta forgets", nproc=2, steps=1, device="cpu")
    assert report.exit_status == 1 and report.findings[0].parameters == ["0.weight", "0.bias"], report
    assert "to_empty(" in report.runs[0].where[0].source
