//! A child process that ends with its owner.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Process {
    child: Child,
    output: Option<BufReader<ChildStdout>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        Self { output: child.stdout.take().map(BufReader::new), child }
    }

    /// For a process that takes and gives one JSON value a line.
    pub fn converse(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, message: &impl Serialize) {
        let input = self.child.stdin.as_mut().expect("a pipe to the process");
        writeln!(input, "{}", serde_json::to_string(message).expect("JSON")).expect("a running process");
    }

    /// Empty once the process has ended.
    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        self.output.as_mut().expect("a pipe from the process").read_line(&mut line).expect("text");
        line
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> T {
        let line = self.read_line();
        serde_json::from_str(&line).unwrap_or_else(|error| panic!("the process answered {line:?}: {error}"))
    }

    pub fn ask<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> T {
        self.send(message);
        self.receive()
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill_process(Pid::from_child(&self.child), signal).expect("our own child");
        }
    }

    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|status| status.is_some())
    }

    pub fn succeeded(&mut self) -> bool {
        self.child.wait().is_ok_and(|status| status.success())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
