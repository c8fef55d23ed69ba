//! What a write through one handle reaches. In doubt that is too much, never too little.
//!
//! | The handle | Reaches |
//! |---|---|
//! | a namespace's | that tenant's entry, and the shared one |
//! | any other | the entry outside all namespaces, and every tenant's |

use crate::function::{Count, Site, Warning};
use crate::invalidation::Invalidation;
use crate::key::Key;
use crate::state::Cache;
use crate::store::Removal;

impl Cache {
    /// The name is not qualified yet.
    pub(crate) fn removals(&self, removal: Removal, name: Key) -> impl Iterator<Item = Invalidation> + use<> {
        let of_shared = if removal.is_of_tag() { Removal::SharedTag } else { Removal::SharedEntry };
        let shared = self.namespace.as_ref().map(|_| Invalidation::Remove(of_shared, name.clone()));
        std::iter::once(Invalidation::Remove(removal, self.qualify(name))).chain(shared)
    }

    pub(crate) fn admits(&self, filter: &str, member: String) -> impl Iterator<Item = Invalidation> + use<> {
        let (own, filter) = (self.qualify_name(filter).into_owned(), filter.to_owned());
        let wider = if self.namespace.is_some() {
            Some(Invalidation::Admit { filter, member: member.clone() })
        } else {
            self.lacks_tenant().then(|| Invalidation::AdmitEverywhere { filter, member: member.clone() })
        };
        std::iter::once(Invalidation::Admit { filter: own, member }).chain(wider)
    }

    /// Counts a write that names no tenant.
    pub(crate) fn note_write(&self, site: &'static Site) {
        if self.lacks_tenant() {
            let advice = "run it inside `namespace(..).scope(..)`, or write `shared = true` or use `Cache::shared` if all \
                tenants share its rows";
            self.inner.functions.of(site).count_for_reason(Count::WideEvictions, Warning::EvictedEverywhere, advice);
        }
    }
}
