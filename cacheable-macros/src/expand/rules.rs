//! The options that are evaluated in each call: `ttl` as an expression or a closure, `unless`, `fallback_if`, and tags
//! from the result.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::visit_mut::VisitMut;
use syn::{Expr, ExprClosure, Ident, PathArguments, ReceiverKind, Stmt, Type};

use super::keys::Fragments;
use super::{Expansion, at, hygienic};
use crate::signature::{BoundNames, ungroup};
use crate::tokens;

impl Expansion<'_> {
    /// Binds `name` to `runner` with the rules. This comes before the body, which takes the arguments.
    pub(super) fn with_rules(&self, name: &TokenStream, runner: &TokenStream) -> TokenStream {
        let mut kept = Vec::new();
        let mut calls = TokenStream::new();
        let mut fragments = Fragments::default();
        if self.has_result_tags() {
            let templates = self.options.tags.iter().filter(|tag| self.uses_result(tag));
            let tags: TokenStream =
                templates.map(|tag| self.keys.each_from_result(tag, &mut fragments, &hygienic!(__tags.push))).collect();
            let tags = (!tags.is_empty())
                .then(|| hygienic!(if let ::core::option::Option::Some(__result) = __result { #tags }));
            let rows = self.row_tags_of_result(&mut fragments);
            calls.extend(hygienic!(.result_tags(move |__result, __tags| { #tags #rows })));
        }
        let fragments = fragments.statements;
        if let Some(ttl) = &self.options.ttl_expression {
            // Only a bound of `Fn` gives a closure's parameter its type.
            let method = if may_be_closure(ttl) { quote!(ttl_of_value) } else { quote_spanned!(at(ttl.span())=> ttl) };
            let ttl = self.rule(ttl, &mut kept);
            calls.extend(quote!(.#method(#ttl)));
        }
        if let Some(unless) = &self.options.unless {
            let unless = self.rule(unless, &mut kept);
            calls.extend(quote!(.unless(#unless)));
        }
        if let Some(test) = &self.options.fallback_if {
            let span = at(test.span());
            let test = self.rule(test, &mut kept);
            calls.extend(quote_spanned!(span=> .fallback_if(__shape, #test)));
        }
        // The traits of an `impl Trait` are not known until the body has been checked.
        let compare =
            (!has_unnamed_value(&self.function.output)).then(|| hygienic!(.compare(|__traits| __traits.comparison())));
        hygienic! {
            #fragments
            #(#kept)*
            let #name = #runner #compare #calls;
        }
    }

    pub(super) fn has_result_tags(&self) -> bool {
        self.options.tags.iter().any(|tag| self.uses_result(tag))
            || self.options.reads.iter().any(|read| self.is_from_result(read))
    }

    /// A closure runs after the body, so it gets its own copy of each part of an argument that the body takes.
    fn rule(&self, expression: &Expr, kept: &mut Vec<TokenStream>) -> TokenStream {
        let Expr::Closure(closure) = expression else { return expression.to_token_stream() };
        let mut closure: ExprClosure = closure.clone();
        if self.options.spawns_body() {
            closure.capture.get_or_insert_default();
        }
        let mut own_names = BoundNames(Vec::new());
        own_names.visit_expr_closure(&closure);
        let mut shared = self.arguments_that_the_body_takes();
        // A `move` closure cannot do with the reference that stands in for a clone, but an `Arc` always has a clone.
        shared.retain(|(name, is_counted)| !own_names.0.contains(name) && (*is_counted || closure.capture.is_none()));
        Keeper { shared, kept, private: self.private(Span::call_site()) }.visit_expr_mut(&mut closure.body);
        closure.to_token_stream()
    }

    /// Each with whether its type is `Arc` or `Rc`. Those that the body can change are left out: a copy from before the
    /// body would hide the change, so the compiler is left to refuse the closure.
    fn arguments_that_the_body_takes(&self) -> Vec<(Ident, bool)> {
        let mut taken = Vec::new();
        if let Some(receiver) = self.function.signature.receiver().filter(|receiver| receiver.mutability.is_none()) {
            let name = Ident::new("self", receiver.self_token.span);
            match &receiver.kind {
                ReceiverKind::Value => taken.push((name, false)),
                ReceiverKind::Typed(_, ty) if is_counted(ty) => taken.push((name, true)),
                _ => {}
            }
        }
        for argument in &self.function.arguments {
            if !argument.is_mutable && !matches!(argument.ty, Some(Type::Reference(_))) {
                taken.push((argument.name.clone(), argument.ty.as_ref().is_some_and(is_counted)));
            }
        }
        taken.retain(|(name, _)| self.function.body_may_use(name));
        taken
    }
}

fn has_unnamed_value(output: &Type) -> bool {
    if let Type::Path(ty) = ungroup(output)
        && let Some(last) = ty.path.segments.last().filter(|last| last.ident == "Result")
        && let PathArguments::AngleBracketed(inner) = &last.arguments
    {
        return tokens::find(&inner.args.first(), "_").is_some();
    }
    tokens::find(output, "_").is_some()
}

fn is_counted(ty: &Type) -> bool {
    let Type::Path(ty) = ungroup(ty) else { return false };
    ty.path.segments.last().is_some_and(|last| last.ident == "Arc" || last.ident == "Rc")
}

fn may_be_closure(expression: &Expr) -> bool {
    let ends_in_closure =
        |block: &syn::Block| matches!(block.stmts.last(), Some(Stmt::Expr(last, None)) if may_be_closure(last));
    match expression {
        Expr::Closure(_) | Expr::Macro(_) => true,
        Expr::Group(inner) => may_be_closure(&inner.expr),
        Expr::Paren(inner) => may_be_closure(&inner.expr),
        Expr::Reference(inner) => may_be_closure(&inner.expr),
        Expr::Block(inner) => ends_in_closure(&inner.block),
        Expr::If(choice) => ends_in_closure(&choice.then_branch),
        Expr::Match(choice) => choice.arms.iter().any(|arm| may_be_closure(&arm.body)),
        _ => false,
    }
}

/// Replaces each use of a shared argument, such as `app.config.ttl`, by a variable that is bound before the body.
struct Keeper<'a> {
    shared: Vec<(Ident, bool)>,
    kept: &'a mut Vec<TokenStream>,
    private: TokenStream,
}

impl VisitMut for Keeper<'_> {
    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        let mut root = &*expression;
        while let Expr::Field(field) = root {
            root = &field.base;
        }
        let is_root = |name: &Ident| matches!(root, Expr::Path(root) if root.path.is_ident(name));
        // An `Arc` is kept whole, since what it points to may have no clone.
        let is_whole = std::ptr::eq(root, expression);
        if !self.shared.iter().any(|(name, is_counted)| is_root(name) && (is_whole || !is_counted)) {
            return syn::visit_mut::visit_expr_mut(self, expression);
        }
        let (private, variable) = (&self.private, tokens::numbered("__kept", self.kept.len()));
        self.kept.push(hygienic!(let #variable = #private::keep(&#expression).kept();));
        *expression = Expr::Verbatim(hygienic!((*#variable)));
    }
}
