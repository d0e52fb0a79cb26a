import os
import re
import subprocess

import pytest

from tests.kit import can_run, last_step

ODD = 'my runs/100% $HOME ${x} %h "q" \\ é'

needs_systemd = pytest.mark.skipif(
    not can_run("systemd-analyze", "--version"), reason="needs systemd-analyze"
)


def setting(unit, key):
    return re.search(f"^{key}=(.*)$", unit, re.MULTILINE)[1]


def words_of(line):
    """By the rules of systemd.service(5), for a line with no variable or specifier left to expand."""
    assert not re.search("[%$]", line.replace("%%", "").replace("$$", ""))
    words = [quoted or bare for quoted, bare in re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', line)]
    return [re.sub(r"\\(.)", r"\1", word).replace("%%", "%").replace("$$", "$") for word in words]


@needs_systemd
@pytest.mark.parametrize("scope", ["--user", "--system"])
def test_systemd_accepts_the_unit_and_reads_odd_paths_as_they_are(bench, scope):
    run = bench.train("train.steps=1", f"run={ODD}")
    path = bench.write("lmstream-test.service", bench.cli("service", run, scope).out)
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    checked = subprocess.run(verify, capture_output=True, text=True)
    assert (checked.returncode, path.name in checked.stderr) == (0, False), checked.stderr
    dump = subprocess.run(
        verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    )
    assert f"WorkingDirectory: {run}\n" in dump.stdout
    assert f"RequiresMountsFor: {run}/run.json " in dump.stdout


def test_the_units_command_starts_the_run_and_does_not_restart_in_vain(bench):
    unit = bench.cli("service", *bench.settings("train.steps=2", f"run={ODD}"), "--system").out
    for line in re.findall("^ExecStart(?:Pre)?=(.*)$", unit, re.MULTILINE):
        subprocess.run(words_of(line), cwd=setting(unit, "WorkingDirectory"), check=True, capture_output=True)
    assert last_step(bench.folder / ODD) == 2
    keys = ("Type", "Restart", "RestartPreventExitStatus", "WantedBy")
    assert [setting(unit, key) for key in keys] == ["notify", "on-failure", "2 3 4", "multi-user.target"]
    assert str(bench.corpus / "a.txt") in setting(unit, "RequiresMountsFor")


def test_a_user_unit_is_installed_with_a_word_on_lingering(bench, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(bench.folder / "config"))
    monkeypatch.setenv("LOGNAME", "someone-who-does-not-linger")
    for _ in range(2):
        done = bench.cli("service", *bench.settings(), "--user", "--install")
        assert (done.code, "enable --now lmstream-one.service" in done.out) == (0, True)
    assert "loginctl enable-linger someone-who-does-not-linger" in done.err
    assert "User=" not in (bench.folder / "config/systemd/user/lmstream-one.service").read_text()
    bench.cli("service", *bench.settings("run=elsewhere/one"), "--user", "--install").refused("--name")


def test_a_line_break_cannot_add_a_line_to_the_unit(bench):
    bench.cli("service", *bench.settings("run=a\nUser=root")).refused("control characters")
    unit = bench.cli("service", *bench.settings("sample.prompts=a\nNice=5")).out
    assert "sample.prompts=a\\x0aNice=5" in setting(unit, "ExecStart")


def test_the_shells_variables_reach_the_service_and_its_secrets_are_named_instead(bench, monkeypatch):
    carried = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NCCL_SOCKET_IFNAME": "^lo,docker0",
        "NCCL_IB_PKEY": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCHINDUCTOR_CACHE_DIR": "/scratch/100% mine",
        "TRITON_CACHE_DIR": "/scratch/triton",
        "TOKENIZERS_PARALLELISM": "false",
        "http_proxy": "http://127.0.0.1:3128",
        "NO_PROXY": "localhost",
        "HF_ENDPOINT": "http://127.0.0.1:8000",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1200",
        "HF_XET_CHUNK_CACHE_SIZE_BYTES": "10000000000",
        "TORCH_BYPASS_CHECKS": "all",
        "AWS_ENDPOINT_URL_STS": "http://127.0.0.1:9000/team@main",
        "AWS_PROFILE": "training",
        "HF_TOKEN_PATH": "/home/me/token",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
        "AWS_SHARED_CREDENTIALS_FILE": "/home/me/credentials",
        "GOOGLE_APPLICATION_CREDENTIALS": "/home/me/key.json",
    }
    secrets = {
        "HF_TOKEN": "hunter2",
        "HUGGING_FACE_HUB_TOKEN": "hunter2",
        "HF_AUTH": "hunter2",
        "AZURE_DEVOPS_EXT_PAT": "hunter2",
        "TRITON_APIKEY": "hunter2",
        "TORCH_HUB_AUTH": "hunter2",
        "TRITON_REDIS_PASS": "hunter2",
        "NCCL_PASSWD": "hunter2",
        "TRITON_AUTHTOKEN": "hunter2",
        "HF_INFERENCE_ENDPOINT": "http://me:a/hunter2@127.0.0.1",
        "TRITON_API_KEY": "hunter2",
        "GOOGLE_CREDENTIALS_FILE": '{"private_key": "hunter2"}',
        "AWS_ACCESS_KEY_ID": "hunter2",
        "AWS_SECRET_ACCESS_KEY": "hunter2",
        "AWS_SESSION_TOKEN": "hunter2",
        "AZURE_STORAGE_CONNECTION_STRING": "AccountKey=hunter2",
        "FSSPEC_S3": '{"secret": "hunter2"}',
        "HTTPS_PROXY": "http://me:hunter2@127.0.0.1:3128",
        "all_proxy": "me:hunter2@127.0.0.1:3128",
        "AWS_ENDPOINT_URL_S3": "http://me:hunter2@127.0.0.1:9000",
    }
    for name, value in (carried | secrets | {"TORCHELASTIC_RUN_ID": "hunter2"}).items():
        monkeypatch.setenv(name, value)
    done = bench.cli("service", *bench.settings(), "--system")
    lines = re.findall("^Environment=(.*)$", done.out, re.MULTILINE)
    written = [words_of(line.replace("$", "$$"))[0] for line in lines]
    assert carried.items() <= dict(each.split("=", 1) for each in written).items()
    assert "hunter2" not in done.out + done.err
    assert set(secrets) <= set(re.findall(r"\w+", done.err))
    assert setting(done.out, "EnvironmentFile") == "-/etc/lmstream/lmstream-one.env"
    assert "/etc/lmstream/lmstream-one.env" in done.err


@needs_systemd
def test_systemd_reads_a_variable_as_the_text_that_it_was(bench, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", value := f"{ODD}' A=b\nNice=5\\")
    path = bench.write("lmstream-test.service", bench.cli("service", *bench.settings(), "--system").out)
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    dump = subprocess.run(
        verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    )
    assert f"Environment: TRITON_CACHE_DIR={value}\n" in dump.stdout
    assert "Nice: 5" not in dump.stdout


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1/a.txt",
        "http://me:a/hunter2@127.0.0.1/a.txt",
        "http://127.0.0.1/a.txt?Signature=hunter2",
    ],
)
def test_a_secret_in_a_setting_is_kept_out_of_the_units_command(bench, url):
    outcome = bench.cli("service", *bench.settings(f"notify.command=echo {url}"))
    outcome.refused("notify.command", "YAML")
    assert "hunter2" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("command", "refused"),
    [
        ("curl -d @- http://127.0.0.1/hooks/hunter2", True),
        ("notify -H 'Authorization: Bearer hunter2'", True),
        ("notify -H 'X-Api-Key: hunter2'", True),
        ("notify --token hunter2", True),
        ("notify hunter2", True),
        ("cat >> alerts.jsonl", False),
    ],
)
def test_an_alert_command_that_may_hold_a_secret_is_kept_out_of_the_unit(bench, command, refused):
    done = bench.cli("service", *bench.settings(f"notify.command={command}"))
    assert (done.code, "notify.command" in done.err) == (2 * refused, refused)
    assert "hunter2" not in done.out + done.err
    done = bench.cli("service", bench.write("a.yaml", f'notify.command: "{command}"'), *bench.settings())
    assert (done.code, "notify.command" in done.out + done.err) == (0, False)
