//! `spinwire exec` and the job's configuration.

use std::fs;
use std::process::Command;

use crate::exec::Prefix;
use crate::{complaint, output};

/// Runs a shell script under `exec`, in a folder whose job.toml holds `config`.
fn exec(prefix: &Prefix, config: &str, options: &[&str], script: &str) -> Command {
    fs::write(prefix.at("job.toml"), config).unwrap();
    let mut command = prefix.spinwire();
    command
        .current_dir(prefix.at(""))
        .arg("exec")
        .args(options)
        .args(["sh", "-c", script]);
    command
}

#[test]
fn the_file_is_forwarded_by_its_absolute_path_whatever_cpus_this_host_has() {
    let prefix = Prefix::new();
    let config = "[[poller]]\ncpus = 1000\n[[poller]]\nnear = 'hsn7'";
    let script = r#"echo "$SPINWIRE_CONFIG"; echo "$OMPI_MCA_mca_base_env_list_internal""#;
    for (options, variable) in [(&["--config", "job.toml"][..], "absent"), (&[], "job.toml")] {
        let seen = output(exec(&prefix, config, options, script).env("SPINWIRE_CONFIG", variable));
        let (path, forwarded) = seen.split_once('\n').unwrap();
        assert_eq!(
            path,
            prefix.at("job.toml").canonicalize().unwrap().as_os_str()
        );
        assert!(forwarded.contains("SPINWIRE_CONFIG"), "{forwarded}");
    }
}

#[test]
fn a_mistake_is_refused_before_anything_is_launched() {
    let prefix = Prefix::new();
    fs::write(prefix.at("odd "), "").unwrap();
    for (file, config, expected) in [
        ("job.toml", "[[poller]]\ncpus=0-3", "line 2: not valid TOML"),
        (
            "job.toml",
            "[[poller]]\ncpus='3-1'",
            "line 2: cpus: 3-1 runs",
        ),
        ("job.toml", "rank 0=a slot=x", "line 1: rankfile:"),
        ("absent", "", "cannot read absent"),
        ("bin", "", "not a regular file"),
        ("odd ", "", "ends in a space"),
    ] {
        let message = complaint(&mut exec(&prefix, config, &["--config", file], "touch ran"));
        assert!(message.contains(expected), "{message}");
    }
    for (name, value) in [
        ("SPINWIRE_POLLERS", "map_cpu:two"),
        ("SPINWIRE_IDLE", "nap"),
    ] {
        let message = complaint(exec(&prefix, "", &[], "touch ran").env(name, value));
        assert!(message.contains(name), "{message}");
    }
    assert!(!prefix.at("ran").exists());
}
