"""The SLURM profile on a real cluster of two nodes, which these tests start on loopback."""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from grpoflow.system.machine import free_port
from grpoflow.system.tether import Tethered
from harness import Project, require, wait_for
from mock_provider import KEY

pytestmark = pytest.mark.slurm

# The executor drops SLURM_CONF from its jobs' environment, so this is the only place where it can be.
CONFIG = Path("/etc/slurm/slurm.conf")
OURS = "# Written by grpoflow's tests, which remove it again.\n"
SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/jobs.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
# The tests ask squeue for ended jobs, which SLURM would otherwise forget after five minutes.
MinJobAge=7200
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=DEFAULT CPUs=4 RealMemory=32000 Gres=gpu:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=cpu Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=ALL State=UP
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""
PROFILE = [
    *("--profile", "profiles/slurm", "--latency-wait=5", "--seconds-between-status-checks=2"),
    *("--slurm-status-command=squeue", "--slurm-no-account", "--slurm-init-seconds-before-status-checks=2"),
]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def jobs(*options):
    """The id, partition, state, GPUs and rule of each job."""
    listing = slurm("squeue", "--noheader", "--Format=JobID:|,Partition:|,State:|,tres-per-job:|,Comment:", *options)
    return [line.strip().split("|") for line in listing.splitlines()]


@pytest.fixture
def cluster():
    require(all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))), "SLURM is not installed")
    require(os.geteuid() == 0, "starting SLURM needs root")
    require(not CONFIG.exists() or CONFIG.read_text().startswith(OURS), f"{CONFIG} belongs to a real cluster")
    gres = CONFIG.with_name("gres.conf")
    require(not gres.exists() or gres.read_text().startswith(OURS), f"{gres} belongs to a real cluster")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        for index in range(2):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))  # each is a /dev/null
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        settings = SETTINGS.format(host=host, ports=[free_port() for _ in range(3)], folder=folder)
        for path, text in ((CONFIG, settings), (gres, f"Name=gpu File={folder}/gpu[0-1]\n")):
            path.write_text(OURS + text)
            stack.callback(path.unlink)
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        munged = ["munged", "--foreground", "--force", *(f"--{name}={folder / file}" for name, file in files.items())]
        for command in (munged, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in ("n1", "n2"))):
            stack.enter_context(closing(Tethered(command, os.environ)))
            wait_for((folder / "munge.socket").exists, 30)
        wait_for(lambda: set(slurm("sinfo", "--noheader", "--format=%T").split()) == {"idle"}, 60)
        yield
        if left := [job[0] for job in jobs()]:
            slurm("scancel", *left)
            wait_for(lambda: not jobs(), 60)


@pytest.fixture
def study(tmp_path, models):
    """In a folder with a plain name, as the executor does not quote paths. The cluster's GPUs are only names."""
    return Project(tmp_path / "study", models).edit(results="results", resources={"cpu_fallback": True})


@pytest.fixture
def submitted(study, tmp_path):
    """A function that gives the `sbatch` lines of the train jobs so far."""
    spy = tmp_path / "bin" / "sbatch"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho "$@" >> {spy}.log\nexec {shutil.which("sbatch")} "$@"\n')
    spy.chmod(0o755)
    study.env["PATH"] = f"{spy.parent}{os.pathsep}{os.environ['PATH']}"
    return lambda: [line for line in spy.with_suffix(".log").read_text().splitlines() if "rule_train" in line]


def preempt():
    assert slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


def test_a_study_with_a_cancelled_job_ends_like_a_local_one(cluster, study, twin, submitted, monkeypatch):
    monkeypatch.chdir(study.folder)
    for each in (study, twin):
        each.edit(
            train={"steps": 40, "learning_rate": 0.003}, eval={"every": 40}, arms={"e1": {"reward": {"deviation": 0.5}}}
        )
    with study.running(*PROFILE, "--set-resources", "train:slurm_partition=gpu", "train:runtime=20") as controller:
        wait_for(lambda: study.store.arm("e1").is_ready, 300)
        wait_for(study.store.arm("e1").run(42).step_file(9).exists, 300)
        [victim] = [job[0] for job in jobs() if "train" in job[4] and "e1" in job[4]]
        slurm("scancel", victim)
        assert controller.wait(900) == 0, (study.folder / "background.log").read_text()

    assert "carrying on from step" in (study.results / "logs/train/e1.seed-42.log").read_text()
    twin.run("train")
    for arm in ("e0", "e1"):
        assert study.adapter(arm) == twin.adapter(arm)
        assert study.records(arm) == twin.records(arm)
    assert study.sql("SELECT count(*) FROM rollouts") == [(2 * 40 * 16,)]
    ran = {(rule.split("_")[1], partition, "gpu" in gpus) for _, partition, _, gpus, rule in jobs("--states=all")}
    assert {("train", "gpu", True), ("database", "cpu", False), ("report", "cpu", False)} <= ran
    for line in submitted():
        assert {"--nodes=1", "--gpus=1"} <= set(line.split())
        assert "--ntasks" not in line


def test_a_run_on_two_nodes_makes_the_one_process_update_through_a_killed_node_and_a_preemption(
    cluster, study, twin, submitted, provider, monkeypatch
):
    """A LoRA trains under DDP. A full fine-tune trains under FSDP, and is interrupted twice."""
    monkeypatch.chdir(study.folder)
    arms = {"full": {"adapter": {"kind": "full"}}}
    for each in (study, twin):
        train = {"steps": 12, "learning_rate": 1e-4, "beta": 0.02}
        each.edit(judge=provider.paid_judge(concurrency=16), train=train, eval={"every": 12}, arms=arms)
    twin.run("train")
    provider.delay, study.env["MOCK_JUDGE_KEY"] = 1, KEY
    study.edit(resources={"nodes": 2}, arms={"full": {"resources": {"shard": True}}})
    run = study.prepare().arm("full").run(42)
    targets = [f"results/{arm}/seed-42/run.json" for arm in ("full", "e0")]
    with study.running(targets[0], *PROFILE) as controller:
        wait_for(run.step_file(3).exists, 400)
        [agent] = [each for each in psutil.process_iter() if is_further_agent(each, study)]
        agent.kill()
        wait_for(run.step_file(7).exists, 400)
        preempt()
        assert controller.wait(600) == 0, (study.folder / "background.log").read_text()
    study.snakemake(targets[1], *PROFILE)

    states = [
        state for _, _, state, _, rule in sorted(jobs("--states=all"), key=lambda job: int(job[0])) if "full" in rule
    ]
    assert states == ["FAILED", "PREEMPTED", "COMPLETED"]
    assert all({"--nodes=2", "--ntasks=2", "--gres=gpu:1"} <= set(line.split()) for line in submitted())
    for arm in ("e0", "full"):
        assert study.outcome(arm)["hardware"]["processes"] == 2
        for ours, theirs in zip(study.records(arm), twin.records(arm), strict=True):
            assert [row["completion"] for row in ours["rollouts"]] == [row["completion"] for row in theirs["rollouts"]]
            assert ours["figures"]["grad_norm"] == pytest.approx(theirs["figures"]["grad_norm"], rel=1e-3)
        [weights] = (study.results / arm / "seed-42/final").glob("*.safetensors")
        expected = load_file(twin.results / arm / "seed-42/final" / weights.name)
        torch.testing.assert_close(load_file(weights), expected, atol=2e-5, rtol=0)


def is_further_agent(process, study):
    """The process that `srun` started on the second node for this study."""
    with suppress(psutil.Error):
        command = process.cmdline()
        return command[1:4] == ["-P", "-m", "grpoflow.train.launch"] and command[4].startswith(str(study.folder))


def test_a_run_longer_than_the_time_limit_is_submitted_until_it_ends(cluster, study, provider, monkeypatch):
    """Two minutes leave a slow machine time to start. The judge's delay keeps a fast one from ending in one job.

    Two runs share the job.
    """
    monkeypatch.chdir(study.folder)
    provider.delay = 4
    study.edit(
        judge=provider.paid_judge(concurrency=16),
        train={"steps": 40, "save_every": 40, "learning_rate": 1e-4},
        eval={"every": 40},
        guardrail={"enabled": False},
        seeds=[42, 43],
        resources={"runs_per_job": "auto"},
    )
    run = study.prepare().arm("e0").run(42)
    with study.running(
        "results/e0/final", "results/e0/seed-43/final", *PROFILE, "--set-resources", "train:runtime=2"
    ) as controller:
        wait_for(lambda: any(run.saved_steps()), 600, every=0.5)
        provider.delay = 0
        assert controller.wait(600) == 0, (study.folder / "background.log").read_text()
    # Only the deadline saves before step 40, and the log is the last attempt's.
    assert "carrying on from step" in (study.results / "logs/train/e0.seed-42.log").read_text()
    for seed in (42, 43):
        assert (study.outcome(seed=seed)["runs_in_job"], len(study.records(seed=seed))) == (2, 40)
    states = [state for _, _, state, _, rule in jobs("--states=all") if "train" in rule]
    assert len(states) > 1
    assert "TIMEOUT" not in states


@pytest.mark.slow
def test_seeds_are_added_inside_one_command(cluster, study, monkeypatch):
    monkeypatch.chdir(study.folder)
    study.edit(seeds={"min": 3, "max": 4}, arms={"e1": {"reward": {"deviation": 0.5}}}, train={"steps": 2})
    study.edit(resources={"runs_per_job": "auto"}).snakemake(*PROFILE)
    assert study.sql("SELECT planned_seeds FROM contrasts WHERE verdict IS NOT NULL") == [(4,)]
    assert sum("train" in rule for *_, rule in jobs("--states=all")) == 2
