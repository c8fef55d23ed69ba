//! `#[cache_put]` and `#[cache_evict]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};

use super::keys::Fragments;
use super::{Expansion, at, hygienic};
use crate::tokens;

/// Statements that record changes in `__changes`: before the body, and once its result is known.
#[derive(Default)]
struct Changes {
    before: TokenStream,
    after: TokenStream,
    /// The first key, tag or filter that waits for the result.
    awaited: Option<String>,
}

impl Expansion<'_> {
    pub(super) fn put(&self) -> TokenStream {
        let (constants, key, tags) = (self.constants(), self.keys.build(&self.options.keys[0]), self.tags());
        let put = quote_spanned!(self.output_span()=> __shape.put(__policy, #key, &#tags));
        let write = self.write(Changes::default(), &self.with_rules(&hygienic!(__put), &put), &hygienic!(__put));
        hygienic!(#constants #write)
    }

    pub(super) fn evict(&self) -> TokenStream {
        let mut changes = Changes::default();
        let mut fragments = Fragments::default();
        for (method, templates) in [(quote!(evict), &self.options.keys), (quote!(evict_tag), &self.options.tags)] {
            for template in templates {
                if self.uses_result(template) {
                    let take = hygienic!(__changes.#method);
                    changes.after.extend(self.keys.each_from_result(template, &mut fragments, &take));
                    changes.before.extend(std::mem::take(&mut fragments.statements));
                    changes.awaited.get_or_insert_with(|| template.text.clone());
                } else {
                    let key = self.keys.build(template);
                    changes.before.extend(hygienic!(__changes.#method(#key);));
                }
            }
        }
        let (site, write) = (self.site(), self.write(changes, &TokenStream::new(), &hygienic!(__shape)));
        hygienic!(#site #write)
    }

    fn write(&self, mut changes: Changes, prepare: &TokenStream, runner: &TokenStream) -> TokenStream {
        self.admit(&mut changes);
        let Changes { mut before, after, awaited } = changes;
        before.extend(awaited.map(|awaited| hygienic!(__changes.awaits_result(#awaited);)));
        before.extend(self.function.is_above_write.then(|| hygienic!(__changes.stacked();)));
        let (private, shape, target) = (self.private(Span::call_site()), self.shape(), self.target());
        let mutable = (!before.is_empty()).then(|| quote!(mut));
        let (body, method, capture) = match self.options.spawns_body() {
            true => (self.owned_body(), quote!(write_detached), quote!(move)),
            false => (self.pinned_body(), quote!(write), TokenStream::new()),
        };
        let with_result =
            if after.is_empty() { quote!(|_, _| ()) } else { hygienic!(#capture |__result, __changes| { #after }) };
        hygienic! {
            #shape
            let #mutable __changes = #private::Changes::new(__site, #target);
            #before
            #prepare
            #body
            #runner.#method(__changes, __body, #with_result).await
        }
    }

    fn admit(&self, changes: &mut Changes) {
        let Some(admit) = &self.options.admit else { return };
        let (name, member) = (&admit.name, self.keys.argument(admit));
        let record = quote_spanned!(at(name.span())=> __changes.admit(#name, &#member););
        if admit.argument.is_none() && self.options.keys.first().is_some_and(|key| self.uses_result(key)) {
            return changes.after.extend(record);
        }
        let argument = admit.argument.as_ref().filter(|_| self.function.argument("result").is_none());
        match argument.and_then(|argument| tokens::find(argument, "result")) {
            // The user's `result` has its own hygiene, so it is bound to ours.
            Some(result) => {
                changes.after.extend(hygienic!(let #result = __result; #record));
                changes.awaited.get_or_insert_with(|| name.value());
            }
            None => changes.before.extend(record),
        }
    }
}
