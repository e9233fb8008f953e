use crate::{SPINWIRE, json, watched};

#[test]
fn what_is_lacking_comes_with_a_remedy() {
    let mut info = watched("prlimit");
    info.args(["--memlock=65536", "--nofile=100", SPINWIRE, "info"]);
    let found = json(info.env("SPINWIRE_CHUNK", "1"));
    for (name, detail, remedy) in [
        ("memlock", "64 KiB", "ulimit -l"),
        ("descriptors", "100", "nofile"),
        ("configuration", "SPINWIRE_CHUNK", "correct"),
    ] {
        assert_eq!(found[name]["ok"], false);
        assert!(
            found[name]["detail"].as_str().unwrap().contains(detail),
            "{found}"
        );
        assert!(
            found[name]["remedy"].as_str().unwrap().contains(remedy),
            "{found}"
        );
    }
}

#[test]
fn a_network_that_this_host_lacks_is_found() {
    for (name, value) in [
        ("SPINWIRE_INTERFACES", "nosuch0"),
        ("SPINWIRE_BIND", "203.0.113.9"),
    ] {
        let found = json(watched(SPINWIRE).arg("info").env(name, value))["configuration"].take();
        assert_eq!(found["ok"], false);
        assert!(found["detail"].as_str().unwrap().contains(value), "{found}");
    }
}

#[test]
fn one_cpu_is_too_few_only_outside_a_launcher() {
    let machine = spinwire::Machine::detect().unwrap();
    let cpu = machine.cpus().iter().find(|cpu| cpu.allowed).unwrap().id;
    let mut info = watched("taskset");
    info.args(["-c", &cpu.to_string(), SPINWIRE, "info"]);
    assert_eq!(json(&mut info)["topology"]["ok"], false);
    let mut info = watched("taskset");
    info.args(["-c", &cpu.to_string(), SPINWIRE, "info"]);
    for (name, value) in [("RANK", "0"), ("LOCAL_RANK", "0"), ("LOCAL_SIZE", "1")] {
        info.env(format!("OMPI_COMM_WORLD_{name}"), value);
    }
    let found = json(&mut info);
    assert_eq!(found["topology"]["ok"], true);
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(found["host"]["detail"], host.trim());
}

#[test]
fn the_route_table_follows_the_settings() {
    let mut info = watched(SPINWIRE);
    info.arg("info").env("SPINWIRE_TRANSPORTS", "tcp");
    let found = json(info.env("SPINWIRE_EAGER_LIMIT", "100"));
    let rows = found["routes"].as_array().unwrap().iter();
    let rows =
        rows.map(|row| format!("{} {} {}", row["transport"], row["route"], row["max_bytes"]));
    let sends = [
        r#""tcp" "eager-copy" 100"#,
        r#""tcp" "rendezvous-stream" null"#,
    ];
    assert_eq!(Vec::from_iter(rows.take(2)), sends);
}
