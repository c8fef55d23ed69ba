//! The off switch: this process's own, and the one in Redis that all processes follow.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::config::{Config, Mode};

const OWN_EVICT_ONLY: u8 = 1;
const FLEET_EVICT_ONLY: u8 = 2;
/// Some calls must not take a local hit: those that are audited, or those of a function that is turned off.
const HAS_EXCEPTIONS: u8 = 4;
/// The process has used a namespace, so a call that names none is in doubt.
const HAS_TENANTS: u8 = 8;

/// One word, so that a local hit reads it all at once.
pub(crate) struct Switch(AtomicU8);

impl Switch {
    pub fn new(config: &Config) -> Self {
        let has_exceptions = config.audit > 0.0 || config.overrides.iter().any(|(_, overrides)| overrides.is_off());
        let switch = Self(AtomicU8::new(if has_exceptions { HAS_EXCEPTIONS } else { 0 }));
        switch.set_own(config.mode);
        switch
    }

    /// Whether every call may take a local hit.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        let is_normal = self.0.load(Ordering::Relaxed) & (OWN_EVICT_ONLY | FLEET_EVICT_ONLY) == 0;
        if is_normal { Mode::Normal } else { Mode::EvictOnly }
    }

    #[inline(always)]
    pub fn has_tenants(&self) -> bool {
        self.0.load(Ordering::Relaxed) & HAS_TENANTS != 0
    }

    pub fn note_tenants(&self) {
        // Each request makes a handle, and must not write the word that every hit reads.
        if !self.has_tenants() {
            self.0.fetch_or(HAS_TENANTS, Ordering::SeqCst);
        }
    }

    pub fn set_own(&self, mode: Mode) {
        self.set(OWN_EVICT_ONLY, mode);
    }

    pub fn set_fleet(&self, mode: Mode) {
        self.set(FLEET_EVICT_ONLY, mode);
    }

    fn set(&self, flag: u8, mode: Mode) {
        let before = self.mode();
        let changed = |flags: u8| {
            Some(if mode == Mode::EvictOnly { flags | flag } else { flags & !flag }).filter(|&new| new != flags)
        };
        if self.0.try_update(Ordering::SeqCst, Ordering::SeqCst, changed).is_ok() && self.mode() != before {
            tracing::warn!(?mode, is_for_all_processes = flag == FLEET_EVICT_ONLY, "the cache's mode has changed");
        }
    }
}
