use std::os::unix::net::UnixStream;
use std::task::Waker;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weir_limits::vm::{ANSWER, QUEUE_BYTES, STREAMS, WINDOW};
use weir_limits::{Layer, Limit, Settings};

use super::frame::{Frame, Kind};
use super::*;
use crate::vm::patient::{Patient, wait};

fn ends() -> (State, State) {
    (State::new(Side::Host, &Limits::default()), State::new(Side::Guest, &Limits::default()))
}

fn exchange(one: &mut State, other: &mut State) {
    while one.has_output() || other.has_output() {
        other.receive(&one.transmit());
        one.receive(&other.transmit());
    }
}

fn ready<T>(poll: Poll<T>) -> T {
    let Poll::Ready(done) = poll else { panic!("it waits") };
    done
}

fn connect(opener: &mut State, other: &mut State) -> u32 {
    let id = ready(opener.open(b"", Waker::noop())).unwrap();
    exchange(opener, other);
    assert_eq!(ready(other.accept(Waker::noop())), Some((id, Vec::new())));
    id
}

fn forge(to: &mut State, kind: Kind, stream: u32, bytes: &[u8]) {
    let mut frame = Vec::new();
    Frame { kind, stream, bytes }.write(&mut frame);
    to.receive(&frame);
}

fn broken_limit(state: &State) -> Option<Limit> {
    let End::Violated(Violation::Limit(exceeded)) = state.end()? else { return None };
    Some(exceeded.limit())
}

fn over(port: &UnixStream, side: Side, limits: &Limits) -> (Channel, thread::JoinHandle<()>) {
    Channel::start(side, (port.try_clone().unwrap(), port.try_clone().unwrap()), limits).unwrap()
}

#[test]
fn a_stalled_stream_holds_its_window_and_no_other_stream() {
    let (mut host, mut guest) = ends();
    let [stalled, moving] = [(); 2].map(|()| connect(&mut guest, &mut host));
    let mut sent = 0;
    while let Poll::Ready(count) = guest.write(stalled, &[1; 5000], Waker::noop()) {
        sent += count.unwrap();
        exchange(&mut guest, &mut host);
    }
    assert_eq!(sent, Limits::default().size(WINDOW));
    for round in 0..200 {
        assert_eq!(ready(guest.write(moving, &[round; 5000], Waker::noop())).unwrap(), 5000);
        exchange(&mut guest, &mut host);
        let mut got = [0; 5000];
        let first = ready(host.read(moving, &mut got, Waker::noop())).unwrap();
        let _ = host.read(moving, &mut got[first..], Waker::noop());
        assert_eq!(got, [round; 5000]);
    }
    assert_eq!(host.end(), None);
    forge(&mut host, Kind::Data, stalled, b"x");
    assert_eq!(broken_limit(&host), Some(WINDOW));
}

#[test]
fn a_stream_past_the_count_waits_and_a_forced_one_is_refused() {
    let (mut host, mut guest) = ends();
    let ids: Vec<_> = (0..Limits::default().get(STREAMS)).map(|_| connect(&mut guest, &mut host)).collect();
    assert!(guest.open(b"", Waker::noop()).is_pending());
    connect(&mut host, &mut guest);
    guest.close(ids[0]);
    exchange(&mut guest, &mut host);
    assert!(guest.open(b"", Waker::noop()).is_pending(), "the host still holds its end");
    host.close(ids[0]);
    exchange(&mut guest, &mut host);
    connect(&mut guest, &mut host);
    forge(&mut host, Kind::Open, 99_999, b"");
    assert_eq!(broken_limit(&host), Some(STREAMS));
}

#[test]
fn a_frame_past_the_bound_is_refused_by_its_header() {
    let (mut host, _) = ends();
    forge(&mut host, Kind::Open, 1, &[0; 16_384]);
    assert_eq!(host.end(), None);
    host.receive(&[Kind::Data as u8, 1, 0, 0, 0, 1, 64]);
    assert_eq!(broken_limit(&host), Some(FRAME_BYTES));
}

#[test]
fn a_peer_that_never_reads_cannot_grow_the_queue() {
    let (mut host, mut guest) = ends();
    let ids = [(); 4].map(|()| connect(&mut host, &mut guest));
    for id in ids {
        while host.write(id, &[0; 4096], Waker::noop()).is_ready() {}
    }
    assert_eq!(host.transmit().len() / 4096, Limits::default().size(QUEUE_BYTES) / 4 / 4096, "writers wait");
    for _ in 0..100_000 {
        forge(&mut host, Kind::Open, 1, b"");
        let Some((id, _)) = ready(host.accept(Waker::noop())) else { break };
        host.close(id);
        forge(&mut host, Kind::Close, 1, b"");
    }
    assert_eq!(broken_limit(&host), Some(QUEUE_BYTES));
}

#[test]
fn frames_out_of_turn_end_the_channel() {
    let cases: [&[(Kind, u32, &[u8])]; 7] = [
        &[(Kind::Open, 2, b"")],
        &[(Kind::Open, 1, b"")],
        &[(Kind::Data, 3, b"x")],
        &[(Kind::Credit, 1, &[1, 0, 0, 0])],
        &[(Kind::Finish, 1, b""), (Kind::Data, 1, b"x")],
        &[(Kind::Close, 1, b""), (Kind::Close, 1, b"")],
        &[(Kind::Leave, 0, b"")],
    ];
    for frames in cases {
        let (mut host, mut guest) = ends();
        connect(&mut guest, &mut host);
        frames.iter().for_each(|(kind, id, bytes)| forge(&mut host, *kind, *id, bytes));
        assert_eq!(host.end(), Some(End::Violated(Violation::OutOfTurn)), "{frames:?}");
    }
}

#[test]
fn a_cut_stream_is_told_from_a_finished_one() {
    let (mut host, mut guest) = ends();
    let [finished, cut] = [(); 2].map(|()| connect(&mut guest, &mut host));
    for id in [finished, cut] {
        ready(host.write(id, b"last", Waker::noop())).unwrap();
    }
    host.cut(cut);
    [finished, cut].into_iter().for_each(|id| host.close(id));
    exchange(&mut host, &mut guest);
    let mut read = |id| ready(guest.read(id, &mut [0; 9], Waker::noop())).map_err(|error| error.kind());
    assert_eq!([read(finished), read(finished)], [Ok(4), Ok(0)]);
    assert_eq!([read(cut), read(cut)], [Ok(4), Err(io::ErrorKind::ConnectionReset)]);
}

#[tokio::test]
async fn many_streams_cross_a_port_and_a_goodbye_leaves_it_clean() {
    let (limits, (near, far)) = (Limits::default(), UnixStream::pair().unwrap());
    for _ in 0..2 {
        let ((host, _), (guest, written)) = (over(&near, Side::Host, &limits), over(&far, Side::Guest, &limits));
        let mut clients = tokio::task::JoinSet::new();
        for number in 0..20u8 {
            let mut stream = host.open(&[number]).await.unwrap();
            let (mut echo, note) = guest.accept().await.unwrap();
            assert_eq!(note, [number]);
            tokio::spawn(async move { tokio::io::copy(&mut echo.clone(), &mut echo).await });
            clients.spawn(async move {
                let (sent, mut got, mut reader) =
                    ((0..=number).cycle().take(300_000).collect::<Vec<_>>(), Vec::new(), stream.clone());
                let write = async { stream.write_all(&sent).await.and(stream.shutdown().await) };
                tokio::try_join!(write, reader.read_to_end(&mut got)).unwrap();
                assert!(got == sent);
            });
        }
        clients.join_all().await;
        let mut open = host.open(b"").await.unwrap();
        host.leave();
        assert_eq!((host.ended().await, guest.ended().await), (End::Left, End::Left));
        assert!(open.read_u8().await.is_err());
        written.join().unwrap();
    }
}

#[test]
fn a_silent_or_dripping_peer_runs_out_of_time() {
    let mut settings = Settings::default();
    settings.set_value(Layer::Operator, ANSWER, 30).unwrap();
    let (short, usual, (near, far)) = (Limits::new(&settings), Limits::default(), UnixStream::pair().unwrap());
    let ((host, _), (guest, _)) = (over(&near, Side::Host, &usual), over(&far, Side::Guest, &usual));
    for drips in [false, true] {
        let mut patient = Patient::new(wait(&usual, host.open(b"")).unwrap().unwrap(), &short);
        let mut other = Patient::new(wait(&usual, guest.accept()).unwrap().unwrap().0, &usual);
        let peer = thread::spawn(move || {
            while drips && other.write_all(b".").is_ok() {
                thread::sleep(Duration::from_millis(2));
            }
            other
        });
        let error = patient.read_to_end(&mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("vm.answer_timeout"), "{error}");
        drop(patient);
        peer.join().unwrap();
    }
}
