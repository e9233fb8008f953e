use std::time::Duration;

use super::*;
use crate::Transport;

fn from_toml(text: &str) -> Result<Config, ConfigError> {
    Ok(Config {
        file: Some(file::parse(Path::new("etc/job.toml"), text)?),
        ..Config::default()
    })
}

fn resolve(config: &Config, variables: &[(&str, &str)]) -> Result<Settings, ConfigError> {
    config.resolve_in(
        variables
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    )
}

#[test]
fn each_source_outranks_the_next() {
    let fallback = Config::default()
        .queue_depth(4)
        .transfer_window(40)
        .unexpected_bytes(400)
        .unexpected_headers(4000);
    let config = from_toml("queue_depth = 3\ntransfer_window = 30\nunexpected_bytes = 300")
        .unwrap()
        .queue_depth(1)
        .or(fallback);
    let variables = [
        ("SPINWIRE_QUEUE_DEPTH", "2"),
        ("SPINWIRE_TRANSFER_WINDOW", "20"),
    ];
    let settings = resolve(&config, &variables).unwrap();
    assert_eq!(settings.queue_depth, 1);
    assert_eq!(settings.transfer_window, 20);
    assert_eq!(settings.unexpected_bytes, 300);
    assert_eq!(settings.unexpected_headers, 4000);
    assert_eq!(settings.peer_timeout, Duration::from_secs(15));
}

#[test]
fn builder_file_and_variables_agree() {
    let built = Config::default()
        .transports([Transport::Tcp, Transport::Shm])
        .driver(Driver::IoUring)
        .ports(7000..=7099)
        .interfaces(["ib0", "eth1"])
        .eager_limit(65536)
        .connect_timeout(Duration::from_millis(1500))
        .firewalled(true)
        .key("Secret");
    let file = "transports = [' TCP', 'Shm']\r\ndriver = 'IO-uring'\r\nports = '7000 - 7099'\r\n\
                interfaces = 'ib0, eth1'\r\neager_limit = '64\u{a0}KiB'\r\n\
                connect_timeout = '1.5 S'\r\nfirewalled = true\r\nkey = 'Secret'\r\n";
    let variables = [
        ("SPINWIRE_TRANSPORTS", "tcp,shm"),
        ("SPINWIRE_DRIVER", "io_uring"),
        ("SPINWIRE_PORTS", "7000-7099"),
        ("SPINWIRE_INTERFACES", "ib0,eth1"),
        ("SPINWIRE_EAGER_LIMIT", "64k"),
        ("SPINWIRE_CONNECT_TIMEOUT", "1500ms"),
        ("SPINWIRE_FIREWALLED", "Yes"),
        ("SPINWIRE_KEY", " Secret\r\n"),
        ("SPINWIRE_CHUNK", ""),
    ];
    let shown = |settings: Settings| (format!("{settings:?}"), settings.key.unwrap());
    let expected = shown(resolve(&built, &[]).unwrap());
    assert_eq!(
        shown(resolve(&from_toml(file).unwrap(), &[]).unwrap()),
        expected
    );
    assert_eq!(
        shown(resolve(&Config::default(), &variables).unwrap()),
        expected
    );
}

#[test]
fn errors_give_the_line_the_cause_and_what_is_allowed() {
    for (text, expected) in [
        (
            "\npeer_timout = '1s'",
            "line 2: unknown key \"peer_timout\"; did you mean peer_timeout?",
        ),
        (
            "[[poller]]\ncpu = 1",
            "line 2: unknown key \"cpu\"; did you mean cpus?",
        ),
        (
            "[[poller]]\n\nbind = '::1'",
            "line 3: unknown key \"bind\"; move it above",
        ),
        ("cpus = 1", "line 1: unknown key \"cpus\"; move it under"),
        (
            "idle = 'nap'",
            "line 1: idle: \"nap\" is not one of spin, yield, sleep",
        ),
        ("transports = ['local']", "use tcp, shm or verbs"),
        ("transports = []", "one or more of tcp, shm and verbs"),
        ("peer_timeout = 15", "not a time with a unit"),
        ("peer_timeout = '100 years'", "between 1 ms and 7 days"),
        ("chunk = 63", "the least is 64"),
        ("rdma_port = 256", "the most is 255"),
        ("rdma_gid = 256", "the most is 255"),
        ("ports = '9-8'", "write 8-9"),
        (
            "[[poller]]\nmask = 10",
            "line 2: mask: write it in hexadecimal",
        ),
        (
            "[[poller]]\ncpus = 1\nnear = 'eth0'",
            "line 3: near: this entry already has cpus",
        ),
        ("[[pollers]]\ncpus = 1", "headed [[poller]]"),
        ("key = 'a'\nkey_file = 'b'", "not both"),
        ("\n\nidle = spin", "line 3: not valid TOML"),
        (
            "[[poller]]\r\ncpus=0-3\r\n",
            "line 2: not valid TOML: this value needs straight quotes, as in cpus = \"0-3\"",
        ),
        ("cpus = 0,2 # two", "as in cpus = \"0,2\""),
        ("cpus = [0-3]", "as in cpus = \"0-3\""),
        ("near = “eth0”", "as in near = \"eth0\""),
        ("idle =\u{a0}'spin'", "a special space, U+00A0"),
        ("key = hunter2", "as in key = \"...\""),
        (
            "chunk = 64\nchunk = 65",
            "line 2: not valid TOML: duplicate key",
        ),
    ] {
        let message = from_toml(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{text:?} gave: {message}");
    }
}

#[test]
fn builder_and_variable_values_are_checked_too() {
    let error = resolve(&Config::default().unexpected_headers(0), &[]).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("configuration: unexpected_headers: 0 is too small")
    );
    let error = resolve(&Config::default(), &[("SPINWIRE_TRANSPORTS", "ib")]).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("SPINWIRE_TRANSPORTS: transports: \"ib\"")
    );
}

#[test]
fn the_key_is_never_shown() {
    let config = Config::default().key("hunter2");
    let settings = resolve(&config, &[]).unwrap();
    let shown = format!("{config:?} {settings:?}");
    assert!(!shown.contains("hunter2"));
    assert!(!shown.contains(&format!("{:?}", settings.key.unwrap())));
}

#[test]
fn files_saved_on_windows_are_read_and_paths_are_relative_to_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    let utf16 = "\u{feff}key_file = 'job.key'\r\n".encode_utf16();
    std::fs::write(&path, Vec::from_iter(utf16.flat_map(u16::to_le_bytes))).unwrap();
    std::fs::write(folder.path().join("job.key"), "\u{feff}secret\r\n").unwrap();
    let variables = [("SPINWIRE_CONFIG", path.to_str().unwrap())];
    assert_eq!(
        resolve(&Config::default(), &variables).unwrap().key,
        resolve(&Config::default().key("secret"), &[]).unwrap().key
    );
}

#[test]
fn an_endless_file_is_refused() {
    let error = Config::from_file("/dev/zero").unwrap_err();
    assert!(error.to_string().contains("larger than 4 MiB"));
}

#[test]
fn only_the_users_own_idle_is_named() {
    let named = |config: Config| config.named_in(std::iter::empty()).unwrap().idle;
    assert_eq!(
        named(from_toml("idle = 'yield'").unwrap()),
        Some(Idle::Yield)
    );
    assert_eq!(named(from_toml("[[poller]]\nidle = 'spin'").unwrap()), None);
    assert_eq!(
        named(Config::default().or(Config::default().idle(Idle::Spin))),
        None
    );
}
