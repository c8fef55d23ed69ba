//! Turning the requests of one pipeline into as few commands as possible.
//!
//! Requests for one key keep their order, except that reads go last, which can only make them newer.

use foldhash::{HashMap, HashSet};

use super::commands::Commands;
use super::network::range_of;
use super::reads::Reads;
use super::request::{Operation, Reply, Request};
use super::script::{Script, ScriptCall};

/// Bounds how long one script keeps Redis from its other clients.
const MAX_GROUP: usize = 256;
const USUAL_COMMAND_BYTES: usize = 256;
const USUAL_NAME_BYTES: usize = 64;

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
    /// For this many commands.
    Several(Reply, usize),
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
    all: Vec<Group>,
    /// The group that the next call may join, by script, number of keys and, where it matters, slot.
    open: HashMap<(usize, usize, Option<u16>), usize>,
    /// The last group with a call in each slot.
    last_of_slot: HashMap<u16, usize>,
}

enum Group {
    Calls(Vec<Request>),
    Other(Request),
}

impl Groups {
    fn add(&mut self, request: Request, span: Span) {
        let call = match &request.operation {
            Operation::Script(call) if call.script.is_grouped && !request.is_asking => call,
            Operation::Commands(Commands { slot: Some(slot), .. }) => {
                if !self.open.is_empty() {
                    self.last_of_slot.insert(*slot, self.all.len());
                }
                return self.all.push(Group::Other(request));
            }
            // Its keys are unknown, so no later call may go ahead of it.
            operation => {
                self.open.clear();
                let is_call = matches!(operation, Operation::Script(_));
                return self.all.push(if is_call { Group::Calls(vec![request]) } else { Group::Other(request) });
            }
        };
        let kind = (address(call.script), call.key_count, (span != Span::AnyKeys).then_some(call.slot));
        let last_of_slot = self.last_of_slot.entry(call.slot).or_default();
        let group = self.open.entry(kind).or_insert(self.all.len());
        match self.all.get_mut(*group) {
            Some(Group::Calls(calls)) if *last_of_slot <= *group && calls.len() < MAX_GROUP => calls.push(request),
            _ => {
                *group = self.all.len();
                self.all.push(Group::Calls(vec![request]));
            }
        }
        *last_of_slot = *group;
    }
}

fn address(script: &'static Script) -> usize {
    std::ptr::from_ref(script).addr()
}

/// The commands, and the recipients of each but the reads at the end.
pub(super) struct Packed {
    pub commands: Commands,
    pub recipients: Vec<Recipients>,
    pub reads: Reads,
}

impl Packed {
    fn ask_if(&mut self, is_asking: bool) {
        if is_asking {
            self.commands.push(&[b"ASKING"]);
            self.recipients.push(Recipients::Nobody);
        }
    }

    fn push(&mut self, Request { operation, reply, is_asking, .. }: Request) {
        self.ask_if(is_asking);
        match operation {
            Operation::Commands(own) => {
                self.commands.append(&own);
                let is_one = own.count == 1;
                self.recipients.push(if is_one {
                    Recipients::Command(reply)
                } else {
                    Recipients::Several(reply, own.count)
                });
            }
            Operation::Get { name, .. } => {
                self.commands.push(&[b"GET", &name]);
                self.recipients.push(Recipients::Get(reply));
            }
            Operation::Script(_) => {}
        }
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
        let is_read = |request: &Request| matches!(request.operation, Operation::Get { .. }) && !request.is_asking;
        let others = requests.iter().filter(|request| !is_read(request)).count();
        let commands = Commands::with_capacity(others * USUAL_COMMAND_BYTES + requests.len() * USUAL_NAME_BYTES);
        let mut groups = Groups { all: Vec::with_capacity(others), ..Groups::default() };
        for request in requests.extract_if(.., |request| !is_read(request)) {
            groups.add(request, self.span);
        }
        let mut packed = Packed { commands, recipients: Vec::with_capacity(groups.all.len()), reads: Reads::default() };
        for group in groups.all {
            match group {
                Group::Calls(requests) => self.pack_calls(requests, &mut packed),
                Group::Other(request) => packed.push(request),
            }
        }
        if !requests.is_empty() {
            packed.reads = Reads::pack(requests, self.span, &mut packed.commands);
        }
        packed
    }

    fn pack_calls(&mut self, requests: Vec<Request>, packed: &mut Packed) {
        packed.ask_if(requests.iter().any(|request| request.is_asking));
        let calls: Vec<&ScriptCall> = requests
            .iter()
            .filter_map(|request| if let Operation::Script(call) = &request.operation { Some(call) } else { None })
            .collect();
        let Some(&&ScriptCall { script, .. }) = calls.first() else { return };
        let was_sent = self.sent_scripts.as_mut().is_some_and(|sent| !sent.insert(address(script)));
        let is_by_hash = was_sent && !script.always_sends_text && !calls.iter().any(|call| call.needs_text);
        self.write_calls(&calls, is_by_hash, &mut packed.commands);
        packed.recipients.push(Recipients::Script { requests, is_grouped: script.is_grouped, is_by_hash });
    }

    fn write_calls(&self, calls: &[&ScriptCall], is_by_hash: bool, commands: &mut Commands) {
        let Some(first @ &&ScriptCall { script, key_count, slot, .. }) = calls.first() else { return };
        let source = script.source();
        let (verb, body) = if is_by_hash { ("EVALSHA", &source.hash) } else { ("EVAL", &source.text) };
        let shared =
            self.group_arguments.get(range_of(slot, self.group_arguments.len())).map_or(&[][..], Vec::as_slice);
        let width = first.words().count();
        commands.begin(3 + calls.len() * width + if script.is_grouped { 1 + shared.len() } else { 0 });
        commands.word(verb.as_bytes());
        commands.word(body.as_bytes());
        commands.number(key_count * calls.len());
        let mut rows: Vec<_> = calls.iter().map(|call| call.words()).collect();
        let mut add_columns = |commands: &mut Commands, count: usize| {
            for _ in 0..count {
                rows.iter_mut().for_each(|row| commands.word(row.next().unwrap_or_default()));
            }
        };
        add_columns(commands, key_count);
        if script.is_grouped {
            commands.number(calls.len());
            shared.iter().for_each(|argument| commands.word(argument.as_bytes()));
        }
        add_columns(commands, width - key_count);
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
        let text = String::from_utf8(packed.commands.bytes).unwrap();
        let words = |command: &str| command.lines().skip(2).step_by(2).collect::<Vec<_>>().join(" ");
        text.split('*').skip(1).map(words).collect()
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
        let in_slot = |slot| Commands { slot: Some(slot), ..Commands::default().and(&[b"SET"]) }.into();
        let around_a_slot = commands(Span::AnyKeys, [call(&A, 1), in_slot(2), call(&A, 3), call(&A, 2)]);
        assert_eq!(around_a_slot, ["EVAL a 2 k1 k3 2 v1 v3", "SET", "EVAL a 1 k2 1 v2"]);
    }
}
