//! Places where `shuttle` may switch tasks while `interleavings` runs.

use std::cell::Cell;

thread_local!(pub(crate) static IS_EXPLORING: Cell<bool> = const { Cell::new(false) });

pub(crate) fn here() {
    if IS_EXPLORING.get() && !std::thread::panicking() {
        shuttle::thread::sleep(std::time::Duration::ZERO);
    }
}
