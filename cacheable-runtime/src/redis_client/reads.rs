//! The reads of one pipeline. Each key is read once, however many callers want it.

use foldhash::{HashMap, HashMapExt};
use redis::Value;

use super::commands::Commands;
use super::error::{RequestError, RequestResult};
use super::fetched::{Fetched, Read};
use super::packer::Span;
use super::request::{Answer, Reply, Request};

#[derive(Default)]
pub(super) struct Reads {
    /// Each caller, and how many keys it reads besides its first.
    callers: Vec<(Reply, usize)>,
    /// For the keys of each caller in turn, their places in `values`.
    places: Vec<usize>,
    /// One for each distinct key.
    values: Vec<Slot>,
    is_one_command: bool,
    /// One for each command that failed.
    errors: Vec<RequestError>,
}

struct Slot {
    is_shared: bool,
    /// Or the place of its command's error.
    value: Result<Option<Fetched>, usize>,
}

impl Reads {
    /// Adds the commands for these requests, which are all reads, to the end of the pipeline.
    pub fn pack(requests: Vec<Request>, span: Span, commands: &mut Commands) -> Self {
        let mut known = HashMap::<&[u8], usize>::with_capacity(requests.len());
        let mut distinct: Vec<&[u8]> = Vec::with_capacity(requests.len());
        let mut places: Vec<usize> = Vec::with_capacity(requests.len());
        let mut values: Vec<Slot> = Vec::with_capacity(requests.len());
        for name in requests.iter().flat_map(|request| request.operation.names_to_read()) {
            let place = *known.entry(name).or_insert(distinct.len());
            places.push(place);
            if let Some(slot) = values.get_mut(place) {
                slot.is_shared = true;
            } else {
                distinct.push(name);
                values.push(Slot { is_shared: false, value: Ok(None) });
            }
        }
        // One key's answer is quicker to read outside a list.
        let is_one_command = span != Span::OneSlot && distinct.len() > 1;
        if is_one_command {
            commands.begin(1 + distinct.len());
            commands.word(b"MGET");
            distinct.into_iter().for_each(|name| commands.word(name));
        } else {
            distinct.into_iter().for_each(|name| commands.push(&[b"GET", name]));
        }
        let caller = |request: Request| (request.reply, request.operation.names_to_read().skip(1).count());
        Self { callers: requests.into_iter().map(caller).collect(), places, values, is_one_command, errors: Vec::new() }
    }

    /// Takes the answers to its commands.
    pub fn receive(&mut self, mut answers: impl Iterator<Item = Value>) {
        if !self.is_one_command {
            return self.fill(answers);
        }
        match answers.next() {
            Some(Value::Array(values)) if values.len() == self.values.len() => self.fill(values.into_iter()),
            Some(Value::ServerError(error)) => self.fail(RequestError::of_server(&error)),
            _ => self.fail(RequestError::BadReply),
        }
    }

    fn fill(&mut self, values: impl Iterator<Item = Value>) {
        for (slot, value) in self.values.iter_mut().zip(values) {
            slot.value = match value {
                Value::BulkString(bytes) if slot.is_shared => Ok(Some(Fetched::shared(bytes))),
                Value::BulkString(bytes) => Ok(Some(Fetched::Own(bytes))),
                Value::ServerError(error) if !is_wrong_type(&error) => {
                    self.errors.push(RequestError::of_server(&error));
                    Err(self.errors.len() - 1)
                }
                _ => Ok(None),
            };
        }
    }

    pub fn fail(&mut self, error: RequestError) {
        self.errors = vec![error];
        self.values.iter_mut().for_each(|slot| slot.value = Err(0));
    }

    pub fn errors(&self) -> &[RequestError] {
        &self.errors
    }

    pub fn deliver(mut self) {
        let mut take = |&place: &usize| match &mut self.values[place] {
            Slot { value: Ok(value), is_shared: true } => Ok(value.clone()),
            Slot { value: Ok(value), is_shared: false } => Ok(value.take()),
            Slot { value: Err(error), .. } => Err(self.errors[*error].clone()),
        };
        let mut first = 0;
        for (reply, others) in self.callers {
            let read = take(&self.places[first]).and_then(|value| {
                let tags = self.places[first + 1..][..others].iter().map(&mut take).collect::<RequestResult<_>>()?;
                Ok(Answer::Read(Read { value, tags }))
            });
            first += 1 + others;
            let _ = reply.send(read);
        }
    }
}

/// `MGET` gives nothing for such a key, so `GET` is taken to mean the same.
pub(super) fn is_wrong_type(error: &redis::ServerError) -> bool {
    error.code() == "WRONGTYPE"
}
