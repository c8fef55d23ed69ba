//! Turns a checked attribute into calls of the runtime.

mod keys;
mod owned;
mod read;
mod reads;
mod rules;
mod transaction;
mod uncalled;
mod write;

#[cfg(test)]
mod tests;

use proc_macro2::{Delimiter, Group, Literal, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, Result};

use self::keys::Keys;
pub(crate) use self::keys::key_macro;
use self::transaction::Suspect;
use crate::duration::Jitter;
use crate::options::{Attribute, Detach, Options, Setting};
use crate::signature::Function;
use crate::template::Template;
use crate::{checks, detach};

/// `quote!` whose locals the user's code can neither see nor shadow. Their names start with `__`, since hygiene does
/// not hide the user's unit structs and constants, such as Diesel's columns, from a `let`.
macro_rules! hygienic {
    ($($tokens:tt)*) => { quote::quote_spanned!(proc_macro2::Span::mixed_site()=> $($tokens)*) };
}
use hygienic;

/// A span that errors point to, and that resolves names as `hygienic!` does.
fn at(span: Span) -> Span {
    Span::mixed_site().located_at(span)
}

pub(crate) fn attribute(attribute: Attribute, options: TokenStream, function: TokenStream) -> TokenStream {
    try_attribute(attribute, options, function.clone()).unwrap_or_else(|error| {
        // The function stays, so that its callers show no errors of their own.
        let error = error.into_compile_error();
        quote!(#error #function)
    })
}

fn try_attribute(attribute: Attribute, options: TokenStream, function: TokenStream) -> Result<TokenStream> {
    let mut options = Options::parse(attribute, options)?;
    let function: Function = syn::parse2(function)?;
    if options.detach == Detach::Unset && detach::awaits_result(attribute, &options, &function) {
        options.detach = Detach::ByDefault;
    }
    checks::check(attribute, &options, &function)?;
    let (keys, suspects) = (Keys::of_function(&options, &function), Suspect::all(attribute, &options, &function));
    let expansion = Expansion { options: &options, function: &function, keys, suspects };
    let statements = match attribute {
        Attribute::Cacheable => expansion.cacheable(),
        Attribute::Batch => expansion.batch(),
        Attribute::Put => expansion.put(),
        Attribute::Evict => expansion.evict(),
    };
    let (runtime, private) = (&expansion.keys.runtime, expansion.private(Span::call_site()));
    let transaction = expansion.transaction_state();
    Ok(function.with_body(quote!(use #runtime::__private as #private; #transaction #statements)))
}

/// The pieces that the four attributes share.
struct Expansion<'a> {
    options: &'a Options,
    function: &'a Function,
    keys: Keys<'a>,
    suspects: Vec<Suspect<'a>>,
}

impl Expansion<'_> {
    fn private(&self, span: Span) -> TokenStream {
        self.keys.private(span)
    }

    /// Binds `__shape`, which knows whether the function returns a `Result` or an `Option`.
    fn shape(&self) -> TokenStream {
        let (private, output) = (self.private(Span::call_site()), &self.function.output);
        hygienic!(let __shape = #private::probe::<#output>().shape();)
    }

    /// Binds `__site`, the function's identity, and with `reads` also `__declaration`.
    fn site(&self) -> TokenStream {
        let private = self.private(Span::call_site());
        let max_loads = self.options.max_loads.map(|limit| quote!(.max_loads(#limit)));
        let trusts = self.options.trusts.iter().flat_map(|(_, names)| names);
        let derives = self.options.auto.map(|_| quote!(.derives(&[#(#trusts),*])));
        let site = hygienic!(static SITE: #private::Site = #private::Site::new(|| #private::name_of(|| ())) #max_loads #derives;);
        if !self.options.has_reads() {
            return hygienic!(let __site = { #site &SITE };);
        }
        let declaration = self.declaration();
        hygienic!(let (__site, __declaration) = { #site #declaration (&SITE, &DECLARATION) };)
    }

    /// Binds `__site`, and `__policy`, the function's options.
    fn constants(&self) -> TokenStream {
        let (private, site) = (self.private(Span::call_site()), self.site());
        let base = self.options.base_policy.as_ref().map_or_else(|| quote!(#private::Policy::new()), operand);
        let settings = self.options.policy.iter().map(|(name, setting)| {
            let time = |time| self.time(time);
            match setting {
                Setting::Time(value) => {
                    let value = time(value);
                    quote!(.#name(#value))
                }
                Setting::Never => quote!(.#name(#private::Policy::NEVER)),
                Setting::Jitter(Jitter::Range(least, most)) => {
                    let (least, most) = (time(least), time(most));
                    quote!(.jitter(#least, #most))
                }
                Setting::Jitter(Jitter::Percent(percent)) => quote!(.jitter_percent(#percent)),
                Setting::Flag(value) => quote!(.#name(#value)),
                Setting::Number(value) => quote!(.#name(#value)),
            }
        });
        let instance = (!self.options.ignores("Self")).then(|| quote!(.instance(|| #private::instance_of(|| ()))));
        let has_late_tags = self.has_result_tags() || self.options.auto.is_some();
        let result_tags = has_late_tags.then(|| quote!(.with_result_tags()));
        hygienic! {
            #site
            let __policy = &const { #base #(#settings)* #instance #result_tags };
        }
    }

    fn time(&self, time: &std::time::Duration) -> TokenStream {
        let (private, millis) = (self.private(Span::call_site()), Literal::u128_unsuffixed(time.as_millis()));
        quote!(#private::millis(#millis))
    }

    fn uses_result(&self, template: &Template) -> bool {
        template.placeholders().any(|placeholder| placeholder.root == "result")
            && self.function.argument("result").is_none()
    }

    /// Which cache the call uses, if any.
    fn target(&self) -> TokenStream {
        if self.options.has_reads() {
            return hygienic!(__target);
        }
        let (cache, modifiers) = (self.cache(), self.target_modifiers());
        quote!(#cache #modifiers)
    }

    /// The calls that follow [`cache`](Self::cache).
    fn target_modifiers(&self) -> TokenStream {
        let condition = self.options.condition.iter();
        let shared = self.options.is_shared.then(|| quote!(.shared()));
        let transaction = (!self.suspects.is_empty()).then(|| hygienic!(.in_transaction(__transaction)));
        quote!(#(.when(#condition))* #shared #transaction)
    }

    fn cache(&self) -> TokenStream {
        let private = self.private(Span::call_site());
        match &self.options.cache {
            Some(cache) if is_operand(cache) => quote!(#private::Target::explicit(&#cache)),
            Some(cache) => {
                let cache = operand(cache);
                // Under a plain `&`, the arms of an `if`, a `match` or an `.await` would have to give an owned cache.
                hygienic!(#private::Target::explicit(&*&#cache))
            }
            None => quote!(#private::Target::current()),
        }
    }

    /// Where a value that cannot be cached is reported.
    fn output_span(&self) -> Span {
        at(self.function.output.span())
    }

    /// The user's statements as a future. The dead `return` fixes its type for `?` and coercions.
    fn future(&self, prelude: &TokenStream, statements: TokenStream) -> TokenStream {
        let mut body = Group::new(Delimiter::Brace, statements);
        // In the user's own context, `unused_braces` would fire.
        body.set_span(Span::call_site().located_at(self.function.body_span));
        let block = self.function.braced(hygienic! {
            if let ::core::option::Option::Some(__output) = __shape.no_output() { return __output; }
            #prelude
            #body
        });
        quote_spanned!(self.function.body_span=> async move #block)
    }

    /// Binds `__body`. Pinned here, it is not copied into each future that it passes through.
    fn pinned_body(&self) -> TokenStream {
        let future = self.future(&TokenStream::new(), self.function.body.clone());
        hygienic!(let __body = ::core::pin::pin!(#future);)
    }
}

/// Whether the expression can follow `&` or precede `.`.
fn is_operand(expression: &Expr) -> bool {
    matches!(expression, Expr::Path(_) | Expr::Field(_) | Expr::Call(_) | Expr::MethodCall(_))
}

/// The expression, in parentheses where it needs them.
fn operand(expression: &Expr) -> TokenStream {
    if is_operand(expression) {
        expression.to_token_stream()
    } else {
        quote_spanned!(at(expression.span())=> (#expression))
    }
}
