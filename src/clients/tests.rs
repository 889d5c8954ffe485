use super::*;

const FALL: u32 = 4;
const ELB: &str = "ELB-HealthChecker/2.0";
const CURL: &str = "curl/8.5.0";

/// When, from which address, with which user agent, for which path.
type Request = (f64, u32, String, String);

fn from(number: u32) -> Checker {
    Checker { from: std::net::Ipv4Addr::from_bits(number).into(), to: [10, 0, 0, 1].into() }
}

fn requests(seconds: impl IntoIterator<Item = f64>, address: impl Fn(u32) -> u32, agent: &str) -> Vec<Request> {
    seconds.into_iter().zip(0..).map(|(at, index)| (at, address(index), agent.into(), "/healthz".into())).collect()
}

fn every(interval: f64, start: f64) -> impl Iterator<Item = f64> {
    (0..).map(move |round| start + interval * f64::from(round)).take_while(|at| *at < 2000.0)
}

/// Drains at `start`, and returns the second at which the wait ends.
fn wait_ends(start: f64, clients: &[Vec<Request>]) -> f64 {
    let mut requests = clients.concat();
    requests.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut clients, mut requests) = (ClientTable::default(), requests.into_iter().peekable());
    let ends = every(0.25, start).find(|&now| {
        while let Some((at, address, agent, path)) = requests.next_if(|it| it.0 <= now) {
            let (ok, at) = (Some(at < start), Duration::from_secs_f64(at));
            clients.note(from(address), RequestKind::Verdict(&path), agent.as_bytes(), ok, at);
            assert!(clients.by_key.len() <= MAX_CLIENTS);
        }
        clients.senders(FALL, Duration::from_secs_f64(now)).iter().all(|it| it.turned_away)
    });
    ends.expect("the wait ends")
}

#[test]
fn a_wait_ends_with_the_fourth_refusal_however_new_the_load_balancer_is() {
    for agent in [ELB, ""] {
        for (interval, start, ends) in [(5.0, 1.0, 20.0), (30.0, 29.0, 120.0), (5.0, 6.0, 25.0), (300.0, 601.0, 1800.0)]
        {
            assert_eq!(wait_ends(start, &[requests(every(interval, 0.0), |_| 1, agent)]), ends);
        }
    }
    let in_pairs = [0.0, 0.01].map(|start| requests(every(10.0, start), |_| 1, ELB));
    assert!((37.0..=40.0).contains(&wait_ends(1.0, &in_pairs)));
}

#[test]
fn each_node_of_a_load_balancer_is_waited_for() {
    let nodes = [1, 2, 3].map(|node| requests(every(10.0, f64::from(node)), move |_| node, ELB));
    assert_eq!(wait_ends(4.0, &nodes), 43.0);
    let (quick, slow) = (requests(every(0.25, 0.0), |_| 1, ""), requests(every(20.0, 9.0), |_| 2, ""));
    assert_eq!(wait_ends(10.0, &[quick, slow]), 89.0);
}

#[test]
fn a_load_balancer_that_rotates_among_addresses_is_waited_for() {
    for agent in [ELB, CURL] {
        assert_eq!(wait_ends(601.0, &[requests(every(2.0, 0.0), |index| index, agent)]), 608.0);
    }
    for addresses in [2, 5, 12] {
        for start in [1.0, 7.0, 101.0] {
            let took = wait_ends(start, &[requests(every(2.0, 0.0), |index| index % addresses, ELB)]) - start;
            assert!((7.0..=8.0 * f64::from(addresses)).contains(&took), "{addresses} {start}: {took}");
        }
    }
}

#[test]
fn no_crowd_pushes_out_the_load_balancer() {
    let same_address_or_not = [1, 2].into_iter().flat_map(|address| [(address, 0, 1, 0), (address, 0, 0, 1)]);
    for (address, addresses, agents, paths) in same_address_or_not.chain([(2, 1, 0, 0)]) {
        let mut clients = ClientTable::default();
        for second in [0, 10, 20] {
            clients.note(from(1), RequestKind::Verdict("/"), ELB.as_bytes(), Some(true), Duration::from_secs(second));
        }
        // Each member of the crowd comes often enough to look like a regular.
        for (index, round) in (0..300).flat_map(|index| (0..3).map(move |round| (index, round))) {
            let (agent, path) = (format!("agent {}", index * agents), format!("/healthz/port/{}", index * paths));
            let at = Duration::from_millis(u64::from(21_000 + index * 10 + round * 1000));
            clients.note(
                from(address + index * addresses),
                RequestKind::Verdict(&path),
                agent.as_bytes(),
                Some(true),
                at,
            );
        }
        let senders = clients.senders(FALL, Duration::from_secs(26));
        assert!(senders.iter().any(|it| it.interval == Some(Duration::from_secs(10))));
        assert!(clients.by_key.len() <= MAX_CLIENTS);
    }
    let once_each = Vec::from_iter((0..999).map(|index| (1.0, 2, format!("agent {index}"), "/healthz".into())));
    for (address, agent) in [(1, ELB), (2, ELB), (2, "")] {
        assert_eq!(wait_ends(2.0, &[requests(every(5.0, 0.0), |_| address, agent), once_each.clone()]), 20.0);
    }
}

#[test]
fn nobody_waits_for_a_person_but_a_script_that_keeps_time_counts() {
    for seconds in
        [&[0.0][..], &[0.0, 20.0], &[0.0, 5.0, 10.0], &[0.0, 2.0, 9.0, 12.0, 30.0], &[0.0, 100.0, 200.0, 300.0]]
    {
        let start = seconds[seconds.len() - 1] + 1.0;
        assert_eq!(wait_ends(start, &[requests(seconds.iter().copied(), |_| 1, CURL)]), start, "{seconds:?}");
    }
    assert_eq!(wait_ends(21.0, &[requests(every(5.0, 0.0), |_| 1, CURL)]), 40.0);
    let unsteady = every(1.0, 0.0).zip([0.0, 0.7].into_iter().cycle()).map(|(at, late)| at + late);
    assert!(wait_ends(21.0, &[requests(unsteady, |_| 1, CURL)]) >= 25.0);
}

#[test]
fn a_stranger_that_does_not_come_back_holds_a_wait_only_for_the_longest_usual_interval() {
    assert_eq!(wait_ends(1.0, &[requests([0.0], |_| 1, "")]), 35.25);
    assert_eq!(wait_ends(91.0, &[requests([0.0, 90.0], |_| 1, "")]), 125.25);
    assert_eq!(wait_ends(1.0, &[requests([1.0], |_| 1, "")]), 1.0, "it has never had a 200");
}

#[test]
fn a_gap_in_the_checks_is_not_their_interval() {
    let mut clients = ClientTable::default();
    for millisecond in [0, 5000, 5010, 10_000, 44_000] {
        clients.note(from(1), RequestKind::Verdict("/"), b"", Some(true), Duration::from_millis(millisecond));
    }
    assert_eq!(clients.all()[0].usual_interval(), Some(Duration::from_millis(4990)));
}

#[test]
fn any_number_of_ports_may_be_asked_for_and_each_is_forgotten_in_time() {
    let (mut clients, at) = (ClientTable::default(), Duration::from_secs);
    (30000..=32767).for_each(|port| clients.note_port(port, at(0)));
    clients.note_port(30080, at(300));
    assert_eq!(clients.asked_ports(at(300)).len(), 2768);
    assert_eq!(clients.asked_ports(at(400)), [30080].into());
    clients.note_port(30081, at(400));
    assert_eq!(clients.asked_ports(at(400)), BTreeSet::from([30080, 30081]));
}

#[test]
fn a_load_balancer_with_more_checks_than_the_table_holds_is_waited_for() {
    let checks = Vec::from_iter((0..400).map(|check| {
        let times = every(5.0, f64::from(check) / 100.0).take(8);
        Vec::from_iter(times.map(|at| (at, check % 20, ELB.into(), format!("/healthz/port/{}", check / 20))))
    }));
    assert!(wait_ends(14.5, &checks) >= 32.0);
}
