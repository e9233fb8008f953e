//! `spinwire exec` around small shell commands. tests/mpi runs it around real launchers.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{SPINWIRE, complaint, json, output, watched};

/// A prefix laid out as `make install` does it, whose provider is not a library at all.
pub struct Prefix(TempDir);

impl Prefix {
    pub fn new() -> Prefix {
        let folder = TempDir::with_prefix_in("a prefix ", env!("CARGO_TARGET_TMPDIR"));
        let prefix = Prefix(folder.unwrap());
        fs::create_dir_all(prefix.at("lib/spinwire")).unwrap();
        fs::create_dir(prefix.at("bin")).unwrap();
        fs::hard_link(SPINWIRE, prefix.at("bin/spinwire")).unwrap();
        fs::write(prefix.at("lib/spinwire/libspinwire_fi.so"), [b'x'; 100]).unwrap();
        prefix
    }

    pub fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn spinwire(&self) -> Command {
        let mut command = watched(self.at("bin/spinwire").to_str().unwrap());
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.0.path());
        command
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.spinwire();
        command.args(["exec", "sh", "-c", script, "sh"]);
        command
    }
}

fn messages(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn arguments_arrive_as_typed() {
    let words: [&[u8]; 7] = [
        b"--help",
        b"--",
        b"-V",
        b"",
        b"a  $HOME *",
        b"\xff\n",
        b"-x",
    ];
    let prefix = Prefix::new();
    let mut command = prefix.spinwire();
    command
        .args(["exec", "printf", "%s|"])
        .args(words.map(OsStr::from_bytes));
    assert_eq!(
        command.output().unwrap().stdout,
        b"--help|--|-V||a  $HOME *|\xff\n|-x|"
    );
    assert_eq!(
        output(prefix.spinwire().args(["exec", "echo", "--", "-h"])),
        "-- -h\n"
    );
}

#[test]
fn the_provider_is_found_where_it_is_named_built_or_installed() {
    let prefix = Prefix::new();
    let path = |named: &str| {
        output(
            prefix
                .shell(r#"printf %s "$FI_PROVIDER_PATH""#)
                .env("FI_PROVIDER_PATH", named),
        )
    };
    let [installed, bin] = ["lib/spinwire", "bin"].map(|at| prefix.at(at).display().to_string());
    assert_eq!(path(""), installed);
    assert_eq!(path("@/opt/other"), format!("@/opt/other:{installed}"));
    fs::write(prefix.at("bin/libspinwire_fi.so"), "").unwrap();
    assert_eq!(path(""), bin);
    assert_eq!(path(&installed), installed);
}

#[test]
fn a_broken_or_missing_provider_is_explained() {
    let prefix = Prefix::new();
    let found = &json(prefix.spinwire().arg("info"))["provider"];
    assert_eq!(found["ok"], false);
    assert!(
        found["detail"]
            .as_str()
            .unwrap()
            .contains("invalid ELF header"),
        "{found}"
    );
    fs::remove_dir_all(prefix.at("lib")).unwrap();
    let message = complaint(&mut prefix.shell("true"));
    assert!(
        message.contains("lib/spinwire") && message.contains("make install"),
        "{message}"
    );
}

#[test]
fn the_users_settings_are_kept_and_named() {
    let prefix = Prefix::new();
    let mut command = prefix
        .shell("echo $FI_PROVIDER $OMPI_MCA_pml $OMPI_MCA_mca_base_env_list $SLURM_EXPORT_ENV");
    command
        .env("FI_PROVIDER", "tcp")
        .env("OMPI_MCA_pml", "ob1")
        .env("OMPI_MCA_mca_base_env_list", "A=1;B");
    command.env("SLURM_EXPORT_ENV", "C=2");
    let seen = output(&mut command);
    let lists = "tcp ob1 FI_PROVIDER;FI_PROVIDER_PATH;SPINWIRE_EXEC_MUSTER;SPINWIRE_EXEC_WITNESS;A=1;B C=2,FI_PROVIDER,";
    assert!(
        seen.starts_with(lists) && seen.contains(",FI_PROVIDER_PATH,"),
        "{seen}"
    );
    assert!(messages(&mut command).contains("keeping your FI_PROVIDER=tcp"));
}

#[test]
fn open_mpi_gets_the_component_or_is_kept_off_the_provider() {
    let prefix = Prefix::new();
    let script = r#"printf %s "$OMPI_MCA_opal_mca_base_component_path|$OMPI_MCA_mtl""#;
    let info = || json(prefix.spinwire().arg("info"))["open_mpi"].clone();
    assert_eq!(output(&mut prefix.shell(script)), "|^ofi");
    assert_eq!(info()["ok"], false);

    let folder = prefix.at("lib/spinwire/openmpi");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("mca_pml_spinwire.so"), "").unwrap();
    let shown = folder.display();
    assert_eq!(
        output(&mut prefix.shell(script)),
        format!("{shown}:SYSTEM_DEFAULT:USER_DEFAULT|")
    );
    let mut own = prefix.shell(script);
    own.env("OMPI_MCA_mca_base_component_path", "/opt/mca");
    assert_eq!(output(&mut own), format!("{shown}:/opt/mca|"));
    assert_eq!(info()["remedy"], format!("run {shown}/build-component"));

    for build in ["pml-5.0.10.so", "pml-5.0.7.so"] {
        fs::write(folder.join(build), "").unwrap();
    }
    assert_eq!(
        info()["detail"],
        format!("{shown} has builds for 5.0.7, 5.0.10")
    );
}

#[test]
fn it_speaks_only_if_no_rank_did() {
    let prefix = Prefix::new();
    let rank = r#"echo rank >>"$SPINWIRE_EXEC_WITNESS""#;
    assert!(messages(&mut prefix.shell("true")).contains("no rank on this host used spinwire"));
    assert_eq!(messages(&mut prefix.shell(rank)), "");
    let failed = prefix.shell("exit 1").output().unwrap();
    assert!(failed.stderr.is_empty(), "{failed:?}");
    assert_eq!(
        fs::read_dir(prefix.at("")).unwrap().count(),
        2,
        "a file was left behind"
    );

    let own = |script| {
        messages(
            prefix
                .shell(script)
                .env("SPINWIRE_EXEC_WITNESS", prefix.at("own")),
        )
    };
    assert_eq!(own(rank), "");
    assert!(
        own("true").contains("no rank"),
        "an earlier job's line counted"
    );
}

#[test]
fn it_ends_as_the_command_did() {
    let prefix = Prefix::new();
    let status = |command: &mut Command| command.output().unwrap().status;
    assert_eq!(status(&mut prefix.shell("exit 42")).code(), Some(42));
    assert_eq!(
        status(&mut prefix.shell("kill -USR1 $$")).signal(),
        Some(libc::SIGUSR1)
    );
    assert_eq!(
        status(prefix.spinwire().args(["exec", "no-such-launcher"])).code(),
        Some(127)
    );
    assert_eq!(
        status(prefix.spinwire().args(["exec", "/dev/null"])).code(),
        Some(126)
    );
}

#[test]
fn signals_reach_the_command() {
    let prefix = Prefix::new();
    for (sent, seen) in [
        (Signal::TERM, "TERM"),
        (Signal::USR1, "USR1"),
        (Signal::KILL, "TERM"),
    ] {
        let script = format!(
            "trap 'echo {seen}; exit 7' {seen}; echo $PPID; for _ in $(seq 600); do sleep 0.05; done"
        );
        let mut child = prefix
            .shell(&script)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let spinwire = Pid::from_raw(lines.next().unwrap().parse().unwrap()).unwrap();
        kill_process(spinwire, sent).unwrap();
        assert_eq!(lines.next().as_deref(), Some(seen));
        assert_eq!(
            child.wait().unwrap().code(),
            (sent != Signal::KILL).then_some(7)
        );
    }
}
