//! Every interleaving of clients and a server. A lost wake-up shows as a deadlock, and a message
//! that is read too early as a wrong answer.

#![cfg(loom)]

use std::sync::Arc;

use loom::thread;
use simrun_plugin_sim::channel::{Channel, Client, Closed, Command, serve};

fn double(command: Command<'_>) -> u64 {
    let Command::Launch { arguments: &[value], .. } = command else { panic!("{command:?}") };
    2 * value
}

fn call(client: &Client, value: u64) -> Result<u64, Closed> {
    client.call(Command::Launch {
        kernel: 0,
        teams: 0,
        threads: 0,
        shared_bytes: 0,
        arguments: &[value],
    })
}

/// Runs a model beside a server, which must end once the channel is closed.
fn with_server(preemptions: usize, model: fn(Arc<Client>)) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.check(move || {
        let channel = Arc::new(Channel::local().unwrap());
        let served = channel.clone();
        let server = thread::spawn(move || serve(&served, double).unwrap());
        model(Arc::new(Client::new(channel.clone())));
        channel.close();
        server.join().unwrap();
    });
}

#[test]
fn each_call_gets_its_own_answer() {
    with_server(2, |client| assert_eq!([call(&client, 1), call(&client, 2)], [Ok(2), Ok(4)]));
}

/// With five threads, switching only where one blocks gives orders enough.
#[test]
fn two_callers_share_a_slot_or_get_one_each() {
    with_server(0, |client| {
        let shared = client.clone();
        let other = thread::spawn(move || call(&shared, 2));
        assert_eq!([call(&client, 1), other.join().unwrap()], [Ok(2), Ok(4)]);
        // The other models explore the end, which would multiply this one's orders.
        loom::stop_exploring();
    });
}

#[test]
fn a_call_that_races_the_servers_end_is_answered_or_told() {
    with_server(2, |client| {
        let shared = client.clone();
        let caller = thread::spawn(move || call(&shared, 1));
        client.channel().close();
        assert!(matches!(caller.join().unwrap(), Ok(2) | Err(Closed)));
    });
}
