//! Echoes 8 bytes between two processes, on spinwire's calls and on tonic, in interleaved rounds.
//!
//! Each end is one pinned thread that runs tokio's current-thread runtime.
//!
//!     cargo run --release --manifest-path bench/calls/Cargo.toml

mod grpc;

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bytes::Bytes;
use spinwire::calls::{Client, Server};
use spinwire::{Config, Poller};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const STACKS: [&str; 3] = ["tonic", "tcp", "shm"];
const ROUNDS: usize = 5;
const WARM_UP: Duration = Duration::from_millis(100);
const ROUND: Duration = Duration::from_millis(500);
const BODY: Bytes = Bytes::from_static(b"8 bytes.");

fn config(transport: &str) -> Result<Config> {
    let config = Config::default().listen(([127, 0, 0, 1], 0).into());
    Ok(config.transports([transport.parse()?]))
}

/// Pins this thread to the first or the second core that the process may use.
fn pin(core: usize) -> Result {
    let two = Config::default().poller(Poller::auto().count(2));
    Ok(two.placements()?[core].pin()?)
}

/// Prints its address, and answers until it is killed.
async fn serve(stack: &str) -> Result {
    pin(0)?;
    if stack == "tonic" {
        return grpc::serve().await;
    }
    let server = Server::open(config(stack)?)?;
    println!("{}", server.address());
    loop {
        let request = server.accept().await;
        // A task for each request, as tonic has.
        tokio::spawn(async {
            let echo = request.body().clone();
            request.reply(echo);
        });
    }
}

/// Prints the calls per second of this many tasks, each of which makes one at a time.
async fn measure<F>(tasks: usize, call: impl Fn() -> F + Clone + Send + 'static) -> Result
where
    F: Future<Output = Result<Bytes>> + Send,
{
    let mut rate = 0.0;
    for duration in [WARM_UP, ROUND] {
        let began = Instant::now();
        let tasks = Vec::from_iter((0..tasks).map(|_| {
            let call = call.clone();
            tokio::spawn(async move {
                let mut calls = 0u32;
                while !calls.is_multiple_of(16) || began.elapsed() < duration {
                    assert_eq!(call().await?, BODY);
                    calls += 1;
                }
                Result::Ok(calls)
            })
        }));
        let mut calls = 0;
        for task in tasks {
            calls += task.await??;
        }
        rate = f64::from(calls) / began.elapsed().as_secs_f64();
    }
    println!("{rate}");
    Ok(())
}

async fn call(stack: &str, address: &str, tasks: usize) -> Result {
    pin(1)?;
    if stack == "tonic" {
        let channel = grpc::connect(address).await?;
        return measure(tasks, move || grpc::call(channel.clone(), BODY)).await;
    }
    let client = Client::open(config(stack)?)?;
    let server = client.peer(&address.parse()?)?;
    measure(tasks, move || {
        let call = client.call(server, 1, BODY);
        async { Ok(call.await?) }
    })
    .await
}

fn rate(stack: &str, tasks: usize) -> Result<f64> {
    let this = || std::env::current_exe().map(Command::new);
    let mut server = this()?.arg(stack).stdout(Stdio::piped()).spawn()?;
    let mut address = String::new();
    BufReader::new(server.stdout.as_mut().ok_or("no pipe")?).read_line(&mut address)?;
    let mut client = this()?;
    client.args([stack, address.trim(), &tasks.to_string()]);
    let printed = client.stderr(Stdio::inherit()).output();
    server.kill().and(server.wait())?;
    Ok(String::from_utf8(printed?.stdout)?.trim().parse()?)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn compare() -> Result {
    println!("in flight  stack     calls/s  times tonic, as the median of {ROUNDS} paired rounds");
    for tasks in [1, 64] {
        let round = |_| STACKS.iter().map(|stack| rate(stack, tasks)).collect();
        let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
        for (index, stack) in STACKS.iter().enumerate() {
            let rate = median(rounds.iter().map(|rates| rates[index]));
            let ratio = median(rounds.iter().map(|rates| rates[index] / rates[0]));
            println!("{tasks:9}  {stack:5}  {rate:10.0}  {ratio:11.1}");
        }
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => compare(),
        [stack] => serve(stack).await,
        [stack, address, tasks] => call(stack, address, tasks.parse()?).await,
        _ => Err("it takes no arguments".into()),
    }
}
