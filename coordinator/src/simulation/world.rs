//! One transaction's surroundings: three participants, the messages between them, and its row in the log.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};
use txshop_protocol::{
    Advice, Answer, Body, COORDINATOR, Call, Code, Decision, Mode, Name, No, Op, Outcome, Problem, Reason, Step,
    barrier::{Effect, Record, Ruling, State, rule},
    chain::{is_taken, next_hop},
};
use txshop_runtime::link::Endpoint;
use uuid::Uuid;

use crate::{
    application::{Application, Facts},
    driver::{Driver, Engine},
    flow::{Flow, file::Definition},
    in_flight::InFlight,
    log::{Begun, Checkpoint, Log, Mark, Reply, Settlement, Standing, Start, Stored},
    meters::Meters,
    modes::messages,
    transaction::Transaction,
};

pub const PARTICIPANTS: usize = 3;
const NAMES: [Name; PARTICIPANTS] = [Name::fixed("a"), Name::fixed("b"), Name::fixed("c")];

/// How much each participant holds, and how much it has applied.
type Held = [(i32, i32); PARTICIPANTS];

#[derive(Default)]
struct Service {
    record: Option<Record>,
    /// An XA branch, whose record is not visible yet.
    prepared: Option<Record>,
    held: i32,
    applied: i32,
    /// A third party's idempotency keys, which are all that it remembers.
    answered: Vec<(Step, Answer)>,
}

impl Service {
    fn apply_blindly(&mut self, op: Op, refuses: bool, needs_time: bool) -> Answer {
        if !self.answered.iter().any(|(step, _)| *step == op.step) {
            let refuses = refuses && op.step == Step::Forward;
            let (held, applied) = match (op.mode, op.step) {
                _ if refuses => (0, 0),
                (Mode::Tcc, Step::Forward) => (1, 0),
                (Mode::Tcc, Step::Commit) => (-1, 1),
                (Mode::Tcc, _) => (-1, 0),
                (_, Step::Forward) => (0, 1),
                _ => (0, -1),
            };
            (self.held, self.applied) = (self.held + held, self.applied + applied);
            self.answered
                .push((op.step, if refuses { Answer::no(Reason::DECLINED, "no") } else { Outcome::Applied.into() }));
        }
        if needs_time {
            let advice = Advice { retry_after: Some(Duration::from_millis(fastrand::u64(..5_000))), output: None };
            return Problem { advice: Some(advice.into()), ..Code::Pending.because("processing") }.into();
        }
        self.answered.iter().find(|(step, _)| *step == op.step).unwrap().1.clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Three members in a line.
    Members,
    /// The first two run together, and the last is a third party that may answer that it is pending.
    ThirdParty,
    /// The same, held for a client who confirms or cancels.
    Held,
}

struct Situation {
    is_stormy: bool,
    /// The first participant is someone else's, and says no without recording it.
    first_is_forgetful: bool,
    kind: Kind,
    wake_at: Instant,
    services: [Service; PARTICIPANTS],
    row: Stored,
    logged_at: Instant,
    /// When the transaction was settled, and a client was told.
    held_when_settled: Option<Held>,
}

#[derive(Clone)]
pub struct World(Arc<Mutex<Situation>>);

impl Situation {
    fn trouble(&self, percent: u8) -> bool {
        self.is_stormy && fastrand::u8(..100) < percent
    }

    fn held(&self) -> Held {
        self.services.each_ref().map(|service| (service.held + i32::from(service.prepared.is_some()), service.applied))
    }

    /// One local transaction. Says too whether it has changed the record.
    fn apply(&mut self, participant: usize, op: Op) -> (Answer, bool) {
        let (refuses, is_cut_short) = (self.trouble(12), self.trouble(25));
        if self.kind != Kind::Members && participant == PARTICIPANTS - 1 {
            return (self.services[participant].apply_blindly(op, refuses, is_cut_short), true);
        }
        let (is_forgetful, service) = (self.first_is_forgetful && participant == 0, &mut self.services[participant]);
        let fingerprint = (op.step == Step::Forward).then_some(1);
        let visible = match (service.prepared.take(), op.step) {
            (Some(branch), Step::Commit) => {
                (service.record, service.applied) = (Some(branch), service.applied + 1);
                return (Outcome::Applied.into(), true);
            }
            // The branch is rolled back, and the participant dies before its fence is written.
            (Some(_), Step::Undo) if is_cut_short => return (lost().into(), false),
            (None, _) | (Some(_), Step::Undo) => service.record.clone(),
            (branch, _) => {
                service.prepared = branch;
                Some(Record::new(op.mode, State::Tried, Some(1)))
            }
        };
        let record = |state: State| Some(Record::new(op.mode, state, Some(1)));
        let (new, effect) = match rule(visible.as_ref(), op, fingerprint) {
            Ruling::Reply(answer) => return (answer, false),
            Ruling::Attempt(..) if refuses => {
                service.record = record(State::Refused).filter(|_| !is_forgetful);
                return (Answer::no(Reason::DECLINED, "no"), true);
            }
            Ruling::Attempt(state, _) if op.mode == Mode::Xa => {
                service.prepared = record(state);
                (None, None)
            }
            Ruling::Attempt(state, effect) => (record(state), Some(effect)),
            Ruling::Advance(state, effect) => (record(state), effect),
            Ruling::Fence | Ruling::Quote => (Some(Record::new(op.mode, State::Cancelled, None)), None),
        };
        let (held, applied) = effect.map_or((0, 0), |effect| match effect {
            Effect::Hold => (1, 0),
            Effect::Confirm => (-1, 1),
            Effect::Release => (-1, 0),
            Effect::Apply => (0, 1),
            Effect::Revert => (0, -1),
        });
        (service.record, service.held, service.applied) = (new, service.held + held, service.applied + applied);
        (Outcome::Applied.into(), true)
    }
}

fn lost() -> Problem {
    Code::Unavailable.because("lost")
}

impl World {
    pub fn new(mode: Mode, kind: Kind) -> Self {
        let start = Start {
            id: Uuid::nil(),
            key: None,
            flow_id: 0,
            flow: None,
            is_to_be_held: kind == Kind::Held,
            accepted_at: Utc::now(),
            mode,
            timeout: Duration::from_millis(fastrand::u64(50..if kind == Kind::Members { 3_000 } else { 20_000 })),
            scope: Name::fixed("scope"),
            input: RawValue::NULL.to_owned().into(),
            faults: Default::default(),
            traceparent: None,
        };
        let (outputs, stuck, marks) = Default::default();
        let row = Stored {
            start,
            age: Duration::ZERO,
            outputs,
            decision: None,
            decided_at: None,
            settled_at: None,
            timeline: None,
            stuck,
            marks,
            waits: None,
            is_parked: false,
            was_parked: false,
        };
        Self(Arc::new(Mutex::new(Situation {
            is_stormy: true,
            first_is_forgetful: !mode.uses_messages() && fastrand::bool(),
            kind,
            wake_at: Instant::now(),
            services: Default::default(),
            row,
            logged_at: Instant::now(),
            held_when_settled: None,
        })))
    }

    pub fn first_driver(&self) -> Driver {
        self.driver(|flow| Transaction::new(self.row().start, flow))
    }

    /// `None` once the transaction is settled.
    pub fn adopter(&self) -> Option<Driver> {
        let row = Some(self.row()).filter(|row| row.settled_at.is_none())?;
        Some(self.driver(|flow| Transaction::restore(row, flow)))
    }

    /// What recovery would start now: nothing while the transaction is parked and not due.
    pub fn next_driver(&self) -> Option<Driver> {
        let mut state = self.0.lock();
        if state.row.is_parked && Instant::now() < state.wake_at {
            return None;
        }
        state.row.was_parked = std::mem::take(&mut state.row.is_parked);
        drop(state);
        self.adopter()
    }

    /// A client cancels at any time, and confirms once it has seen the transaction held.
    pub fn client(&self) {
        let is_held = self.row().marks.has(&COORDINATOR, Mark::Held);
        let cancels = fastrand::u8(..100) < if is_held { 10 } else { 1 };
        if let Some(driver) = self.adopter().filter(|_| is_held || cancels) {
            let proposal = if cancels { Decision::Abort(Reason::new(Reason::CANCELLED, "")) } else { Decision::Commit };
            tokio::spawn(async move { driver.log_decision(proposal).await });
        }
    }

    pub fn calm(&self) {
        self.0.lock().is_stormy = false;
    }

    /// The decision, with what was held when the transaction was settled and what is held now.
    pub fn ending(&self) -> Option<(Decision, [Held; 2])> {
        let state = self.0.lock();
        Some((state.row.decision.clone()?, [state.held_when_settled?, state.held()]))
    }

    fn row(&self) -> Stored {
        let state = self.0.lock();
        Stored { age: state.logged_at.elapsed(), ..state.row.clone() }
    }

    fn driver(&self, tx: impl FnOnce(Arc<Flow>) -> Transaction) -> Driver {
        let file = match *self.0.lock() {
            Situation { kind: Kind::Members, first_is_forgetful: false, .. } => "participant = [{name = 'a'}, {name = 'b'}, {name = 'c'}]",
            Situation { kind: Kind::Members, .. } => "participant = [{name = 'a', url = 'http://a'}, {name = 'b'}, {name = 'c'}]",
            _ => "name = 'trip'\nparticipant = [{name = 'a', url = 'http://a'}, {name = 'b', url = 'http://b', after = []},
                  {name = 'c', url = 'http://c', after = ['a', 'b'], barrier = false}]",
        };
        let connect = |name: &Name, _: &_| {
            Ok(Arc::new(Remote(self.clone(), NAMES.iter().position(|it| it == name).unwrap())) as _)
        };
        let flow = Flow::new(
            toml::from_str::<Definition>(file).unwrap(),
            &Nothing,
            "http://coordinator".parse().unwrap(),
            connect,
        );
        let (log, in_flight, flow) = (Arc::new(self.clone()), InFlight::new(1, 1), Arc::new(flow.unwrap()));
        let engine = Arc::new(Engine {
            outboxes: crate::outboxes::Outboxes::new(Vec::new(), Vec::new()),
            log,
            in_flight,
            xa_slots: Arc::default(),
            meters: Meters::new(""),
            recovered: Mutex::default(),
        });
        Driver { engine, tx: Arc::new(tx(flow)), decorator: None }
    }

    fn trouble(&self, percent: u8) -> bool {
        self.0.lock().trouble(percent)
    }

    fn lag(&self) -> impl Future<Output = ()> + use<> {
        sleep(Duration::from_millis(fastrand::u64(..if self.trouble(8) { 1_500 } else { 30 })))
    }

    /// A request over the network. It arrives even if its sender has died or given up, and it or its answer may be lost.
    fn send<T: Send + 'static>(&self, handle: impl FnOnce(&Self) -> T + Send + 'static) -> Reply<T> {
        let world = self.clone();
        let exchange = tokio::spawn(async move {
            world.lag().await;
            let answer = (!world.trouble(12)).then(|| handle(&world));
            world.lag().await;
            answer.filter(|_| !world.trouble(12)).ok_or_else(lost)
        });
        exchange.map(Result::unwrap).boxed()
    }

    /// A participant's side of a call. In a chain, its next message is part of the same local transaction.
    fn serve(&self, participant: usize, mut call: Call) -> Answer {
        let (answer, has_changed) = self.0.lock().apply(participant, call.op);
        if let Some((receiver, step)) = next_hop(PARTICIPANTS, participant, call.op.step, answer.is_yes())
            && has_changed
            && call.op.mode.uses_messages()
        {
            if let Answer::No(No::Refused(reason)) = &answer {
                call.chain.get_or_insert_default().reason = Some(reason.clone());
            }
            call.op.step = step;
            tokio::spawn(self.clone().relay(receiver, call));
        }
        answer
    }

    async fn relay(self, receiver: Option<usize>, call: Call) {
        // A verdict that is lost leaves the half message hidden until check-back.
        if call.op.mode == Mode::Mq && self.trouble(30) {
            sleep(Duration::from_millis(fastrand::u64(1_000..8_000))).await;
        }
        loop {
            let is_delivered = match (receiver, self.adopter()) {
                (Some(participant), _) => is_taken(&Remote(self.clone(), participant).call(&call).await),
                (None, Some(driver)) => messages::receive(&driver, call.clone()).await.is_ok(),
                (None, None) => true,
            };
            // A relay may die before it deletes what it has delivered.
            if is_delivered && !self.trouble(20) {
                return;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

struct Remote(World, usize);

impl Endpoint for Remote {
    fn call<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer> {
        let Self(world, participant) = self;
        let send = |participant: usize, call: Call| world.send(move |world| world.serve(participant, call));
        if world.trouble(25) {
            drop(send(*participant, call.clone()));
        }
        send(*participant, call.clone()).map(|answer| answer.unwrap_or_else(Answer::Unknown)).boxed()
    }
}

impl Log for World {
    fn begin(&self, _: Arc<Start>, _: Option<usize>) -> Reply<Begun> {
        unreachable!("the row is there from the start")
    }

    fn checkpoint(&self, new: Checkpoint) -> Reply<Option<Standing>> {
        self.send(|world| {
            let row = &mut world.0.lock().row;
            if row.settled_at.is_some() || row.is_parked {
                return None;
            }
            let mut marks = if row.decision.is_none() { new.guarded_marks } else { Default::default() };
            marks.follow(new.marks);
            marks.follow(row.marks.clone());
            if row.decision.is_none() {
                (row.decision, row.decided_at) = new.proposal.unzip();
                row.outputs =
                    new.outputs.map_or(row.outputs.clone(), |outputs| serde_json::from_str(&outputs).unwrap());
            }
            (row.timeline, row.marks, row.waits) = (Some(new.timeline), marks.clone(), new.waits);
            Some(Standing { decided: row.decision.clone().zip(row.decided_at), marks })
        })
    }

    fn park(&self, _: Uuid, wait: Duration, is_decided: bool) -> Reply<()> {
        self.send(move |world| {
            let state = &mut *world.0.lock();
            if state.row.settled_at.is_none() && !std::mem::replace(&mut state.row.is_parked, true) {
                state.wake_at =
                    Instant::now() + if is_decided == state.row.decision.is_some() { wait } else { Duration::ZERO };
            }
        })
    }

    fn unpark(&self, _: Uuid) -> Reply<()> {
        self.send(|world| world.0.lock().row.is_parked = false)
    }

    fn settle(&self, Settlement { decision, is_logged, decided_at, settled_at, .. }: Settlement) -> Reply<bool> {
        self.send(move |world| {
            let state = &mut *world.0.lock();
            let is_expected = state.row.decision.as_ref().map(Decision::status) == is_logged.then(|| decision.status());
            let settles = is_expected && state.row.settled_at.is_none() && !state.row.is_parked;
            if settles {
                (state.row.decision, state.row.decided_at) = (Some(decision), Some(decided_at));
                (state.row.settled_at, state.held_when_settled) = (Some(settled_at), Some(state.held()));
            }
            settles
        })
    }

    fn find(&self, _: Uuid) -> Reply<Option<Stored>> {
        self.send(|world| Some(world.row()))
    }

    fn replace_timeline(&self, _: Uuid, _: String) -> Reply<()> {
        self.send(|_| ())
    }

    /// A wrong no makes the driver send a message again, which must do no harm.
    fn has_message(&self, _: Uuid) -> Reply<bool> {
        self.send(|_| fastrand::bool())
    }
}

struct Nothing;

impl Application for Nothing {
    fn noun(&self) -> &'static str {
        "transaction"
    }

    fn members(&self) -> Vec<Name> {
        NAMES.into()
    }

    fn chain(&self) -> Vec<Name> {
        NAMES.into()
    }

    fn body(&self, _: &str, facts: &Facts) -> Result<String, Reason> {
        Ok(Body::bare(facts.id).json)
    }

    fn input(&self, _: &Name, input: &RawValue) -> Box<RawValue> {
        input.to_owned()
    }

    fn keep(&self, _: &str, _: Mode, _: &RawValue) -> Option<Box<RawValue>> {
        None
    }
}
