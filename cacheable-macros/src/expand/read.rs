//! `#[cacheable]` and `#[cacheable_batch]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Expr, Type};

use super::{Expansion, at, hygienic};
use crate::checks;
use crate::resources::is_resource;
use crate::signature::Argument;
use crate::template::Template;

impl Expansion<'_> {
    pub(super) fn cacheable(&self) -> TokenStream {
        let (constants, shape, begin) = (self.constants(), self.shape(), self.begin());
        let (argument_checks, option_checks) = (self.argument_checks(), self.option_checks());
        let (extras, follow) = (self.extras(), self.follow(&self.hit_by_tokens()));
        let permit = self.permit(&hygienic!(#begin #extras));
        let rules = self.with_rules(&hygienic!(__permit), &hygienic!(__permit));
        let load = if self.options.background.is_some() {
            let body = self.owned_body();
            hygienic!(#body __permit.load_or_spawn(__body).await)
        } else if let Some((_, patience)) = &self.options.soft_timeout {
            let (body, patience) = (self.owned_body(), self.time(patience));
            hygienic!(#body __permit.load_within(#patience, __body).await)
        } else {
            let body = self.pinned_body();
            hygienic!(#body __permit.load(__body).await)
        };
        hygienic! {
            #constants
            #shape
            #argument_checks
            #option_checks
            #follow
            let __permit = #permit;
            #rules
            #load
        }
    }

    /// Returns a local hit, and otherwise gives the call.
    fn begin(&self) -> TokenStream {
        let (private, template) = (self.private(Span::call_site()), &self.options.keys[0]);
        let key = self.keys.statements(template, &quote!(for_read), |placeholder| self.keys.write(placeholder));
        let (target, tags) = (self.target(), self.tags());
        let reader = quote_spanned!(self.output_span()=> __shape.reader(__site, __policy));
        let begin = |reader: TokenStream| {
            hygienic! {
                #key
                match #reader.begin(#target, __key.finish_in_place(), &#tags) {
                    #private::LocalResult::Hit(__output) => return __output,
                    #private::LocalResult::Miss(__call) => __call,
                }
            }
        };
        let Some((head, last)) = template.head().filter(|_| self.may_hit_by_number() && !self.options.has_reads())
        else {
            let begin = begin(reader);
            return hygienic!({ #begin });
        };
        let (number, begin) = (self.keys.number(last), begin(hygienic!(__reader)));
        hygienic!({
            let __reader = #reader;
            if let ::core::option::Option::Some(__output) = __reader.by_number::<false>(#target, #head, #number) {
                return __output;
            }
            #begin
        })
    }

    /// For `reads`: returns a local hit before the follower's view is asked. It repeats the key and the tags, so those must
    /// have no call in them.
    fn hit_by_tokens(&self) -> TokenStream {
        let template = &self.options.keys[0];
        let mut placeholders = self.options.tags.iter().chain([template]).flat_map(Template::placeholders);
        if !self.options.has_reads() || !self.key_decides_rows() || placeholders.any(|one| one.has_call) {
            return TokenStream::new();
        }
        let (private, tags) = (self.private(Span::call_site()), self.declared_tags());
        let key = self.keys.statements(template, &quote!(for_read), |placeholder| self.keys.write(placeholder));
        let reader = quote_spanned!(self.output_span()=> __shape.reader(__site, __policy));
        let by_number = template.head().filter(|_| self.may_hit_by_number()).map(|(head, last)| {
            let number = self.keys.number(last);
            hygienic! {
                if let ::core::option::Option::Some(__output) = #reader.by_number::<true>(__target, #head, #number) {
                    return __output;
                }
            }
        });
        hygienic! {
            #by_number
            if let ::core::option::Option::Some(__tokens) = #private::Reads::last_tokens(__target, __site, __policy) {
                #key
                if let ::core::option::Option::Some(__output) = #reader.by_tokens(__target, __key.finish_in_place(), &#tags, __tokens) {
                    return __output;
                }
            }
        }
    }

    /// `by_number` repeats the target, so that must have no call in it.
    fn may_hit_by_number(&self) -> bool {
        let options = self.options;
        (options.setting("local").is_some() || options.base_policy.is_some())
            && options.tags.is_empty()
            && options.condition.is_none()
            && options.cache.as_ref().is_none_or(is_place)
    }

    pub(super) fn batch(&self) -> TokenStream {
        let Some(each) = &self.options.each else { return TokenStream::new() };
        let (item, list) = (&each.item, &each.list);
        let (constants, shape, target) = (self.constants(), self.shape(), self.target());
        let (key, tags, extras) = (self.keys.build(&self.options.keys[0]), self.tags(), self.extras());
        let begin = quote_spanned!(self.output_span()=> __shape.batch(__site, __policy, #target));
        let batch = hygienic!({
            let mut __batch = #begin;
            __batch.allow_shortcuts();
            for #item in #list.iter() {
                __batch.want(#item, &#key, &#tags) #extras;
            }
            __batch
        });
        let (argument_checks, permit) = (self.argument_checks(), self.permit(&batch));
        let (rules, body) = (self.with_rules(&hygienic!(__permit), &hygienic!(__permit)), self.pinned_body());
        let follow = self.follow(&TokenStream::new());
        let argument = self.function.argument(&list.unraw().to_string());
        let narrow = match argument.and_then(|list| list.ty.as_ref()) {
            Some(Type::Reference(reference)) => {
                let owned = match &*reference.elem {
                    Type::Slice(_) => quote!(::std::vec::Vec<_>),
                    collection => quote!(#collection),
                };
                let mutability = &reference.mutability;
                let target = &reference.elem;
                hygienic! {
                    let (#mutability __missing, __permit): (#owned, _) = #permit.with_missing();
                    let __missing: &#mutability #target = &#mutability __missing;
                }
            }
            owned => hygienic!(let (__missing, __permit): (#owned, _) = #permit.with_missing();),
        };
        // Assigning keeps a `mut` in the signature in use, where shadowing would not.
        let rebind = (!argument.is_some_and(|list| list.is_mutable && !matches!(list.ty, Some(Type::Reference(_)))))
            .then(|| quote!(let));
        hygienic! {
            #constants
            #shape
            #argument_checks
            #follow
            #narrow
            #rebind #list = __missing;
            #rules
            #body
            __permit.load(__body).await
        }
    }

    /// Returns the answer if the cache has one, and otherwise gives the permit to load.
    fn permit(&self, call: &TokenStream) -> TokenStream {
        let private = self.private(Span::call_site());
        let sheds = self.options.on_overload.is_some().then(|| quote!(.shedding()));
        let shed = self.options.on_overload.as_ref().map(
            |handler| hygienic!(#private::LookupResult::Shed(__overloaded) => return __shape.overloaded(__overloaded, #handler),),
        );
        hygienic! {
            match #call #sheds.lookup().await {
                #private::LookupResult::Answer(__output) => return __output,
                #private::LookupResult::Load(__permit) => __permit,
                #shed
            }
        }
    }

    /// Those that are known before the body.
    pub(super) fn tags(&self) -> TokenStream {
        self.with_row_tags(self.declared_tags())
    }

    fn declared_tags(&self) -> TokenStream {
        let tags = self.options.tags.iter().filter(|tag| !self.uses_result(tag)).map(|tag| self.keys.build(tag));
        quote!([#(#tags),*])
    }

    /// What only a miss needs.
    fn extras(&self) -> TokenStream {
        let options = [(quote!(filter), &self.options.filter), (quote!(queue), &self.options.queue)];
        let calls = options.into_iter().filter_map(|(method, named)| {
            let (name, argument) = named.as_ref().map(|named| (&named.name, self.keys.argument(named)))?;
            Some(quote_spanned!(at(name.span())=> .#method(#name, &#argument)))
        });
        let followed = self.options.has_reads().then(|| hygienic!(.followed(__reads.tokens())));
        calls.chain(followed).collect()
    }

    /// These are statements, and no error of the whole attribute, so that a `#[cfg]` on the argument applies to them.
    fn argument_checks(&self) -> TokenStream {
        let checks = checks::arguments_outside_key(self.options, self.function).into_iter().map(|argument| {
            let (cfgs, check) = (&argument.cfgs, self.argument_check(argument));
            quote!(#(#cfgs)* { #check })
        });
        checks.collect()
    }

    fn argument_check(&self, Argument { name, ty, .. }: &Argument) -> TokenStream {
        let message = format!(
            "`{0}` is not in the key, so calls that differ in it would share one entry: add `<{0}>`, `<{0}.field>` or \
             `<#{0}>` to the key, or write `ignore({name})` if it cannot change the answer",
            name.unraw()
        );
        if !ty.as_ref().is_some_and(|ty| is_resource(ty, &self.function.signature.generics)) {
            return syn::Error::new(name.span(), message).into_compile_error();
        }
        // A row can be named `Client` too. The trait is declared here so that its message can name the argument.
        let private = self.private(name.span());
        quote_spanned! {at(name.span())=>
            #[diagnostic::on_unimplemented(message = #message, label = "this can be printed, serialized or hashed, so it is data")]
            trait __Resource: ::core::marker::Sized { fn check(self) {} }
            impl __Resource for #private::Opaque {}
            __Resource::check(#private::argument(&#name).nature());
        }
    }

    fn option_checks(&self) -> TokenStream {
        let null_ttl = self.options.setting("null_ttl").map(|(name, _)| name.span());
        let filter = self.options.filter.as_ref().map(|filter| filter.name.span());
        let span = null_ttl.or(filter).into_iter();
        span.map(|span| quote_spanned!(at(span)=> __shape.returns_option();)).collect()
    }
}

/// A variable, or a field of one.
fn is_place(expression: &Expr) -> bool {
    match expression {
        Expr::Path(_) => true,
        Expr::Field(field) => is_place(&field.base),
        Expr::Reference(reference) => is_place(&reference.expr),
        _ => false,
    }
}
