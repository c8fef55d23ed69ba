//! Turning the requests of one pipeline into as few commands as possible.
//!
//! Requests for one key keep their order, except that reads go last, which can only make them newer.

use foldhash::{HashMap, HashSet};
use redis::{Cmd, Pipeline};

use super::network::range_of;
use super::reads::{Reads, read_command};
use super::request::{Operation, Reply, Request};
use super::script::{Script, ScriptCall};

/// Bounds how long one script keeps Redis from its other clients.
const MAX_GROUP: usize = 256;

/// What a server lets one command span.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Span {
    AnyKeys,
    /// A proxy that splits an `MGET` among its shards, but not a script.
    ScriptsInOneSlot,
    OneSlot,
}

/// Packs for one connection.
pub(super) struct Packer<'a> {
    span: Span,
    group_arguments: &'a [Vec<String>],
    /// The addresses of the scripts whose text it has sent. `None` if the user may not run `EVALSHA`.
    sent_scripts: Option<HashSet<usize>>,
}

/// Who waits for the answer to one command.
pub(super) enum Recipients {
    Nobody,
    Command(Reply),
    /// The requests are kept, in case the server does not know the script's hash.
    Script {
        requests: Vec<Request>,
        is_grouped: bool,
        is_by_hash: bool,
    },
    /// A read that follows an `ASK`.
    Get(Reply),
}

/// Sorts requests into the commands that they will become, in order.
#[derive(Default)]
struct Groups {
    all: Vec<Vec<Request>>,
    /// The group that the next call may join, by script, number of keys and, where it matters, slot.
    open: HashMap<(usize, usize, Option<u16>), usize>,
    /// The last group with a call in each slot.
    last_of_slot: HashMap<u16, usize>,
}

impl Groups {
    fn add(&mut self, request: Request, span: Span) {
        let call = match &request.operation {
            Operation::Script(call) if call.script.is_grouped && !request.is_asking => call,
            // Its keys are unknown, so no later call may go ahead of it.
            _ => {
                self.open.clear();
                return self.all.push(vec![request]);
            }
        };
        let kind = (address(call.script), call.key_count, (span != Span::AnyKeys).then_some(call.slot));
        let last_of_slot = self.last_of_slot.entry(call.slot).or_default();
        let group = self.open.entry(kind).or_insert(self.all.len());
        if *group < *last_of_slot || self.all.get(*group).is_none_or(|calls| calls.len() == MAX_GROUP) {
            *group = self.all.len();
            self.all.push(Vec::new());
        }
        *last_of_slot = *group;
        self.all[*group].push(request);
    }
}

fn address(script: &'static Script) -> usize {
    std::ptr::from_ref(script).addr()
}

/// The commands, and the recipients of each but the reads at the end.
#[derive(Default)]
pub(super) struct Packed {
    pub commands: Pipeline,
    pub recipients: Vec<Recipients>,
    pub reads: Reads,
}

impl Packed {
    fn push(&mut self, command: Cmd, recipients: Recipients) {
        self.commands.add_command(command);
        self.recipients.push(recipients);
    }
}

impl<'a> Packer<'a> {
    pub fn new(span: Span, group_arguments: &'a [Vec<String>]) -> Self {
        Self { span, group_arguments, sent_scripts: Some(HashSet::default()) }
    }

    pub fn stop_using_hashes(&mut self) {
        self.sent_scripts = None;
    }

    pub fn pack(&mut self, mut requests: Vec<Request>) -> Packed {
        let mut groups = Groups::default();
        let is_read = |request: &Request| matches!(request.operation, Operation::Get { .. }) && !request.is_asking;
        for request in requests.extract_if(.., |request| !is_read(request)) {
            groups.add(request, self.span);
        }
        let mut packed = Packed::default();
        for group in groups.all {
            self.pack_group(group, &mut packed);
        }
        packed.reads = Reads::pack(requests, self.span, &mut packed.commands);
        packed
    }

    fn pack_group(&mut self, mut requests: Vec<Request>, packed: &mut Packed) {
        if requests.iter().any(|request| request.is_asking) {
            packed.push(redis::cmd("ASKING"), Recipients::Nobody);
        }
        let calls: Vec<&ScriptCall> = requests
            .iter()
            .filter_map(|request| if let Operation::Script(call) = &request.operation { Some(call) } else { None })
            .collect();
        if let Some(&ScriptCall { script, key_count, .. }) = calls.first().copied() {
            let was_sent = self.sent_scripts.as_mut().is_some_and(|sent| !sent.insert(address(script)));
            let is_by_hash = was_sent && !script.always_sends_text && !calls.iter().any(|call| call.needs_text);
            let command = self.script_command(script, key_count, &calls, is_by_hash);
            return packed.push(command, Recipients::Script { requests, is_grouped: script.is_grouped, is_by_hash });
        }
        match requests.pop() {
            Some(Request { operation: Operation::Command(command), reply, .. }) => {
                packed.push(command, Recipients::Command(reply))
            }
            Some(Request { operation: Operation::Get { name, .. }, reply, .. }) => {
                packed.push(read_command("GET", &[&name]), Recipients::Get(reply))
            }
            _ => {}
        }
    }

    fn script_command(&self, script: &Script, key_count: usize, calls: &[&ScriptCall], is_by_hash: bool) -> Cmd {
        let source = script.source();
        let (verb, body) = if is_by_hash { ("EVALSHA", &source.hash) } else { ("EVAL", &source.text) };
        let width = calls.first().map_or(0, |call| call.words().count());
        let mut command = Cmd::with_capacity(8 + calls.len() * width, body.len() + 128 + calls.len() * width * 48);
        command.arg(verb).arg(body).arg(key_count * calls.len());
        let mut rows: Vec<_> = calls.iter().map(|call| call.words()).collect();
        let mut add_columns = |command: &mut Cmd, count: usize| {
            for _ in 0..count {
                for word in rows.iter_mut().filter_map(Iterator::next) {
                    command.arg(word);
                }
            }
        };
        add_columns(&mut command, key_count);
        if script.is_grouped {
            let range = range_of(calls.first().map_or(0, |call| call.slot), self.group_arguments.len());
            command.arg(calls.len()).arg(self.group_arguments.get(range).map_or(&[][..], Vec::as_slice));
        }
        add_columns(&mut command, width - key_count);
        command
    }
}

#[cfg(test)]
mod tests {
    use super::super::request::{Name, Priority};
    use super::*;
    use crate::base::time::CoarseInstant;

    static A: Script = Script::new(&["a"]).grouped().ordered();
    static B: Script = Script::new(&["b"]).grouped().ordered();

    fn call(script: &'static Script, slot: u16) -> Operation {
        let mut call = script.call(&[Name::from_slice(format!("k{slot}").as_bytes())]).arg(format!("v{slot}"));
        call.slot = slot;
        call.into()
    }

    fn get(name: &str) -> Operation {
        Operation::Get { name: name.as_bytes().into(), others: Vec::new(), expected_bytes: 0 }
    }

    fn commands<const N: usize>(span: Span, operations: [Operation; N]) -> Vec<String> {
        let request = |operation| Request {
            operation,
            priority: Priority::InOrder,
            is_asking: false,
            queued_at: CoarseInstant::PAST,
            reply: tokio::sync::oneshot::channel().0,
        };
        let packed = Packer::new(span, &[]).pack(operations.map(request).into());
        let words = |command: &Cmd| {
            let packed = String::from_utf8(command.get_packed_command()).unwrap();
            packed.lines().skip(2).step_by(2).collect::<Vec<_>>().join(" ")
        };
        packed.commands.cmd_iter().map(words).collect()
    }

    #[test]
    fn calls_of_a_script_and_reads_are_merged() {
        let operations = || [get("x"), call(&A, 1), call(&B, 2), get("y"), call(&A, 3), get("x")];
        assert_eq!(commands(Span::AnyKeys, operations()), ["EVAL a 2 k1 k3 2 v1 v3", "EVAL b 1 k2 1 v2", "MGET x y"]);
        let by_slot = ["EVAL a 1 k1 1 v1", "EVAL b 1 k2 1 v2", "EVAL a 1 k3 1 v3", "GET x", "GET y"];
        assert_eq!(commands(Span::OneSlot, operations()), by_slot);
        assert_eq!(commands(Span::OneSlot, [call(&A, 1), call(&A, 1)]), ["EVAL a 2 k1 k1 2 v1 v1"]);
    }

    #[test]
    fn a_call_overtakes_no_request_that_may_have_its_key() {
        let after_its_slot = commands(Span::AnyKeys, [call(&A, 1), call(&B, 2), call(&A, 2)]);
        assert_eq!(after_its_slot, ["EVAL a 1 k1 1 v1", "EVAL b 1 k2 1 v2", "EVAL a 1 k2 1 v2"]);
        let after_a_command = commands(Span::AnyKeys, [call(&A, 1), redis::cmd("PING").into(), call(&A, 2)]);
        assert_eq!(after_a_command, ["EVAL a 1 k1 1 v1", "PING", "EVAL a 1 k2 1 v2"]);
    }
}
