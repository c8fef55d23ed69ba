//! The order in which entries make room, after S3-FIFO (Yang et al., 2023). A new entry starts in a small
//! queue, and joins the main one only if it is read again, so a scan pushes out little. A hit moves nothing.

use std::collections::BTreeMap;

/// The small queue's part of the capacity is one in this many.
const SMALL_SHARE: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Queue {
    Small,
    Main,
}

/// A place in a queue: a rising number, with the queue in its lowest bit. A bucket has room for seven bytes, which
/// last for centuries.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct QueuePosition([u8; 7]);

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub hash: u64,
    pub weight: u64,
}

#[derive(Default)]
pub(super) struct S3Fifo {
    queues: [BTreeMap<u64, Member>; 2],
    weights: [u64; 2],
    issued: u64,
    /// Parts of the hashes of keys that left lately, about one for each entry. Such a key skips the small queue.
    ghosts: Vec<u32>,
}

impl QueuePosition {
    fn new(number: u64) -> Self {
        let [bytes @ .., _] = number.to_le_bytes();
        Self(bytes)
    }

    fn number(self) -> u64 {
        self.0.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    pub fn queue(self) -> Queue {
        if self.number() % 2 == Queue::Small as u64 { Queue::Small } else { Queue::Main }
    }
}

impl S3Fifo {
    pub fn weight(&self) -> u64 {
        self.weights.iter().sum()
    }

    pub fn join(&mut self, queue: Queue, member: Member) -> QueuePosition {
        self.issued += 2;
        let number = self.issued + queue as u64;
        self.queues[queue as usize].insert(number, member);
        self.weights[queue as usize] += member.weight;
        QueuePosition::new(number)
    }

    pub fn leave(&mut self, position: QueuePosition) {
        let queue = position.queue() as usize;
        self.weights[queue] -= self.queues[queue].remove(&position.number()).map_or(0, |member| member.weight);
    }

    /// The entry to look at when room is needed.
    pub fn oldest(&self, capacity: u64) -> Option<(QueuePosition, Member)> {
        let [small, main] = self.queues.each_ref().map(BTreeMap::first_key_value);
        let is_small_full = self.weights[Queue::Small as usize] >= capacity / SMALL_SHARE;
        if is_small_full { small.or(main) } else { main.or(small) }
            .map(|(&number, &member)| (QueuePosition::new(number), member))
    }

    pub fn remember(&mut self, hash: u64) {
        let entries = self.queues.iter().map(BTreeMap::len).sum::<usize>() + 1;
        if !(entries / 2 + 1..=entries * 2).contains(&self.ghosts.len()) {
            self.ghosts = vec![0; entries];
        }
        let place = self.place_of_ghost(hash);
        self.ghosts[place] = hash as u32;
    }

    /// The queue for a key that is not in the table.
    pub fn queue_for(&mut self, hash: u64) -> Queue {
        let place = self.place_of_ghost(hash);
        match self.ghosts.get_mut(place) {
            Some(ghost) if *ghost == hash as u32 => {
                *ghost = 0;
                Queue::Main
            }
            _ => Queue::Small,
        }
    }

    fn place_of_ghost(&self, hash: u64) -> usize {
        (hash >> 32) as usize % self.ghosts.len().max(1)
    }
}
