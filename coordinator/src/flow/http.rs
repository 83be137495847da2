//! Calls to a participant that takes one request at a time, and whose flow says what its answers mean.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::Semaphore;
use txshop_protocol::{Answer, Call, Code, Problem, Step, request::Request, rules::Rules};
use txshop_runtime::{
    link::Endpoint,
    peer::{MAX_ANSWER_BYTES, Peer},
};

const TURNS: usize = 256;
const TURNS_OF_REPEATS: usize = 64;

pub struct Http {
    peer: Peer,
    rules: Rules,
    timeout: Duration,
    /// By step, for fresh calls and for repeats. A route that hangs takes no connection from any other.
    turns: [[Semaphore; 2]; 3],
}

impl Http {
    pub fn new(peer: Peer, rules: Rules, timeout: Duration) -> Self {
        Self { peer, rules, timeout, turns: [(); 3].map(|()| [TURNS, TURNS_OF_REPEATS].map(Semaphore::new)) }
    }

    pub async fn send(&self, request: &Request, step: Step, is_repeat: bool) -> Result<Answer, Problem> {
        let kind = [Step::Commit, Step::Undo].iter().position(|second| *second == step).unwrap_or(2);
        let turn = tokio::time::timeout(self.timeout, self.turns[kind][usize::from(is_repeat)].acquire()).await;
        let _turn =
            turn.map_err(|_| Code::Unavailable.because(format!("{} has too many calls unanswered", self.peer.name)))?;
        Ok(self.ask(request).await?.0)
    }

    /// Sends it at once. Gives the answer, and the status and the text that it was read from.
    pub async fn ask(&self, request: &Request) -> Result<(Answer, u16, String), Problem> {
        let response = self.peer.send_request(request, self.timeout).await?;
        let mut said = self.peer.redacted(&response.body);
        if response.body.len() > MAX_ANSWER_BYTES {
            // The start of a longer answer is no JSON, whatever it looks like.
            said.push('…');
        }
        let mut answer = self.rules.read(&self.peer.name, response.status.as_u16(), said.trim_prefix('\u{feff}'));
        if let Answer::Unknown(problem) = &mut answer {
            problem.advice.get_or_insert_default().retry_after = response.retry_after();
        }
        Ok((answer, response.status.as_u16(), said))
    }
}

impl Endpoint for Http {
    fn call<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer> {
        Box::pin(async move {
            let Some(request) = &call.request else { return Code::Internal.because("a call has no request").into() };
            self.send(request, call.op.step, call.is_repeat).await.unwrap_or_else(Answer::Unknown)
        })
    }
}
