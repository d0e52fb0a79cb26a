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
