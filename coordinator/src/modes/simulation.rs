//! Searches interleavings: the real drivers and the real barrier, over a simulated network and log that
//! drop, duplicate, delay and crash as a seed dictates. `TXSHOP_SIMULATION_SEED=N` replays one schedule.

use std::{
    cell::RefCell,
    future::poll_fn,
    task::{Context, Poll, Waker},
};

use futures::future::LocalBoxFuture;
use txshop_participant::barrier::{self, Effect, Record, Ruling, State};
use txshop_wire::{Answer, Code, Decision, Mode, Op, Outcome, Reason, Step};

use super::{Run, saga, tcc, xa};

const SCHEDULES: u64 = 20_000;
const PARTICIPANTS: usize = 3;
const STORMY_TURNS: usize = 150;

type Protocol = for<'a> fn(&'a Simulated<'a>) -> LocalBoxFuture<'a, ()>;

#[derive(Default)]
struct Service {
    record: Option<Record>,
    /// An XA branch, whose record is not visible yet.
    prepared: Option<Record>,
    frozen: i32,
    taken: i32,
}

struct World {
    mode: Mode,
    random: fastrand::Rng,
    is_stormy: bool,
    services: [Service; PARTICIPANTS],
    /// Calls that are still in the network, and that nobody waits for.
    strays: Vec<(usize, Step)>,
    decision: Option<Decision>,
    /// What the services held when the order was first settled, and a client was told.
    held_when_settled: Option<[(i32, i32); PARTICIPANTS]>,
}

impl World {
    fn trouble(&mut self, percent: u8) -> bool {
        self.is_stormy && self.random.u8(..100) < percent
    }

    fn held(&self) -> [(i32, i32); PARTICIPANTS] {
        self.services.each_ref().map(|service| (service.frozen + i32::from(service.prepared.is_some()), service.taken))
    }

    fn deliver(&mut self, participant: usize, step: Step) -> Answer {
        let (op, refuses, is_cut_short) = (Op { mode: self.mode, step }, self.trouble(12), self.trouble(25));
        let service = &mut self.services[participant];
        match (service.prepared.take(), step) {
            (None, _) => {}
            (Some(branch), Step::Commit) => {
                (service.record, service.taken) = (Some(branch), service.taken + 1);
                return Ok(Outcome::Applied.into());
            }
            // The branch is rolled back, and the service dies before its fence is written.
            (Some(_), Step::Undo) if is_cut_short => return Err(Code::Unavailable.because("crashed")),
            (Some(_), Step::Undo) => {}
            (branch, _) => {
                service.prepared = branch;
                return Ok(Outcome::Duplicate.into());
            }
        }
        let record = |state: State| Some(Record::empty(op.mode, state, Some(1)));
        let effect = match barrier::rule(service.record.as_ref(), op, (step == Step::Forward).then_some(1)) {
            Ruling::Reply(answer) => return answer,
            Ruling::Attempt(..) if refuses => {
                service.record = record(State::Refused);
                return Err(Code::Declined.because("no"));
            }
            Ruling::Attempt(state, _) if op.mode == Mode::Xa => {
                service.prepared = record(state);
                None
            }
            Ruling::Attempt(state, effect) => {
                service.record = record(state);
                Some(effect)
            }
            Ruling::Advance(state, effect) => {
                service.record = record(state);
                effect
            }
            Ruling::Fence | Ruling::Quote => {
                service.record = Some(Record::empty(op.mode, State::Cancelled, None));
                None
            }
        };
        let (frozen, taken) = effect.map_or((0, 0), |effect| match effect {
            Effect::Freeze => (1, 0),
            Effect::Capture => (-1, 1),
            Effect::Release => (-1, 0),
            Effect::Take => (0, 1),
            Effect::Refund => (0, -1),
        });
        (service.frozen, service.taken) = (service.frozen + frozen, service.taken + taken);
        Ok(Outcome::Applied.into())
    }

    fn deliver_a_stray(&mut self) {
        if !self.strays.is_empty() {
            let (participant, step) = self.strays.swap_remove(self.random.usize(..self.strays.len()));
            let _ = self.deliver(participant, step);
        }
    }

    fn settle(&mut self) {
        self.held_when_settled = self.held_when_settled.or(Some(self.held()));
    }
}

struct Simulated<'a>(&'a RefCell<World>);

impl Simulated<'_> {
    /// Lets anything else happen first, for a random while.
    async fn lag(&self) {
        poll_fn(|_| if self.0.borrow_mut().random.bool() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    async fn call(&self, participant: usize, step: Step) -> Answer {
        let unknown = Err(Code::Unavailable.because("lost"));
        self.lag().await;
        let answer = {
            let mut world = self.0.borrow_mut();
            if world.trouble(25) {
                world.strays.push((participant, step));
            }
            if world.trouble(15) { unknown.clone() } else { world.deliver(participant, step) }
        };
        self.lag().await;
        if self.0.borrow_mut().trouble(15) { unknown } else { answer }
    }

    async fn write<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        self.lag().await;
        let result = change(&mut self.0.borrow_mut());
        self.lag().await;
        result
    }
}

impl Run for Simulated<'_> {
    fn participants(&self) -> usize {
        PARTICIPANTS
    }

    fn logged(&self) -> Option<Decision> {
        // What a driver read when it took over may be out of date.
        let mut world = self.0.borrow_mut();
        if world.trouble(30) { None } else { world.decision.clone() }
    }

    async fn forward(&self, participant: usize) -> Result<(), Reason> {
        while !self.0.borrow_mut().trouble(8) {
            match self.call(participant, Step::Forward).await {
                Err(problem) if problem.code == Code::Unavailable => {}
                answer => return answer.map(drop),
            }
        }
        Err(Code::TimedOut.because("the deadline"))
    }

    async fn decide(&self, proposal: Decision) -> Decision {
        self.write(|world| world.decision.get_or_insert(proposal).clone()).await
    }

    async fn finish(&self, participant: usize, step: Step) {
        while self.call(participant, step).await.is_err() {}
    }

    async fn settle(&self) {
        self.write(World::settle).await;
    }

    async fn conclude(&self, proposal: Decision) -> Option<Decision> {
        self.write(|world| {
            let earlier = world.decision.clone();
            if earlier.is_none() {
                world.decision = Some(proposal);
                world.settle();
            }
            earlier
        })
        .await
    }
}

/// Runs one order under up to two drivers at a time, and says how it ended or what went wrong.
fn run_schedule(mode: Mode, protocol: Protocol, seed: u64) -> Result<Decision, String> {
    let world = RefCell::new(World {
        mode,
        random: fastrand::Rng::with_seed(seed),
        is_stormy: true,
        services: Default::default(),
        strays: Vec::new(),
        decision: None,
        held_when_settled: None,
    });
    let (run, mut context) = (Simulated(&world), Context::from_waker(Waker::noop()));
    let mut drivers: Vec<LocalBoxFuture<()>> = Vec::new();
    for turn in 0..STORMY_TURNS + 2_000 {
        let mut state = world.borrow_mut();
        state.is_stormy = turn < STORMY_TURNS;
        let (is_open, pick) = (state.held_when_settled.is_none(), state.random.usize(..drivers.len().max(1)));
        let (crashes, is_doubled) = (state.trouble(2), drivers.len() < 2 && state.trouble(10));
        if state.trouble(8) {
            state.deliver_a_stray();
        }
        drop(state);
        if is_open && (drivers.is_empty() || is_doubled) {
            drivers.push(protocol(&run));
        } else if drivers.is_empty() {
            break;
        } else if crashes || drivers[pick].as_mut().poll(&mut context).is_ready() {
            drop(drivers.swap_remove(pick));
        }
    }

    let mut world = world.borrow_mut();
    while !world.strays.is_empty() {
        world.deliver_a_stray();
    }
    let (Some(decision), Some(when_settled), true) =
        (world.decision.clone(), world.held_when_settled, drivers.is_empty())
    else {
        return Err(format!("{mode}, seed {seed}: a driver never finished"));
    };
    let expected = [(0, i32::from(decision == Decision::Commit)); PARTICIPANTS];
    match [when_settled, world.held()].into_iter().find(|held| *held != expected) {
        Some(held) => {
            Err(format!("{mode}, seed {seed}: after {}, the services hold (frozen, taken) {held:?}", decision.word()))
        }
        None => Ok(decision),
    }
}

fn search(mode: Mode, protocol: Protocol) -> Result<(), String> {
    if let Ok(seed) = std::env::var("TXSHOP_SIMULATION_SEED") {
        return run_schedule(mode, protocol, seed.parse().unwrap()).map(drop);
    }
    let endings = (0..SCHEDULES).map(|seed| run_schedule(mode, protocol, seed)).collect::<Result<Vec<_>, _>>()?;
    let commits = endings.iter().filter(|ending| **ending == Decision::Commit).count() as u64;
    assert!((SCHEDULES / 5..SCHEDULES * 4 / 5).contains(&commits), "{commits} commits is too one-sided a search");
    Ok(())
}

#[test]
fn every_schedule_of_every_coordinated_mode_is_all_or_nothing() {
    search(Mode::Tcc, |run| Box::pin(tcc::drive(run))).unwrap();
    search(Mode::Saga, |run| Box::pin(saga::drive(run))).unwrap();
    search(Mode::Xa, |run| Box::pin(xa::drive(run))).unwrap();
}

#[test]
fn the_search_finds_an_abort_that_undoes_only_what_its_driver_saw() {
    async fn planted(run: &impl Run) {
        let (mut decision, mut reached) = (run.logged(), PARTICIPANTS);
        for participant in 0..PARTICIPANTS {
            if decision.is_none()
                && let Err(reason) = run.forward(participant).await
            {
                (decision, reached) = (Some(Decision::Abort(reason)), participant + 1);
            }
        }
        if run.decide(decision.unwrap_or(Decision::Commit)).await != Decision::Commit {
            for participant in (0..reached).rev() {
                run.finish(participant, Step::Undo).await;
            }
        }
        run.settle().await;
    }
    let failure = search(Mode::Saga, |run| Box::pin(planted(run))).unwrap_err();
    assert!(failure.contains("seed") && failure.contains("after abort"), "{failure}");
}

#[test]
fn the_search_finds_a_driver_that_ignores_the_winning_decision() {
    async fn planted(run: &impl Run) {
        let mut own = Decision::Commit;
        for participant in 0..PARTICIPANTS {
            own = run.forward(participant).await.map_or_else(Decision::Abort, |()| own);
        }
        run.decide(own.clone()).await;
        super::finish_together(run, &own).await;
    }
    assert!(search(Mode::Tcc, |run| Box::pin(planted(run))).is_err());
}
