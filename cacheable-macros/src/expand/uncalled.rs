//! Learning the type of a value in `reads` without a call, for `check_all_reads`.
//!
//! That takes a `static`, which cannot name a type parameter of the `impl` around it, and a macro cannot see those. So it
//! is tried only for plain values and their fields, whose type no parameter can stand for.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Expr, GenericArgument, Ident, Lifetime, Pat, PathArguments, Type, UnOp, parse_quote};

use super::{Expansion, hygienic};
use crate::reads::Condition;
use crate::signature::ungroup;

const CONTAINERS: &[&str] = &["Arc", "BTreeSet", "Box", "Cow", "HashSet", "Option", "Rc", "Vec", "VecDeque"];
const METHODS: &[&str] = &["as_deref", "as_str", "cloned", "copied", "filter_map", "flatten", "iter", "map"];
const PRIMITIVES: &[&str] = &["String", "bool", "i16", "i32", "i64", "u16", "u32", "u64"];

impl Expansion<'_> {
    /// Statements that bind all that the condition's value uses, though they never run. `None` if that is not safe to try.
    pub(super) fn stand_ins(&self, condition: &Condition) -> Option<TokenStream> {
        let private = self.private(Span::call_site());
        let mut names = Vec::new();
        free_names(&condition.value, &mut names)?;
        // A parameter can have methods, and can be dereferenced.
        let is_plain = !condition.is_list && is_place(&condition.value);
        let mut statements = TokenStream::new();
        for mut name in names {
            let each = self.options.each.as_ref();
            if name == "result" && self.result_in(condition).is_some() {
                let output =
                    self.nameable(&self.function.output).filter(|ty| each.is_none() && (is_plain || is_known(ty)))?;
                statements.extend(hygienic!(let __shape = #private::probe::<#output>().shape();));
                continue;
            } else if let Some(each) = each.filter(|each| each.item == name) {
                name = each.list.clone();
            }
            let argument = self.function.argument(&name.to_string()).filter(|argument| argument.cfgs.is_empty())?;
            let ty = self.nameable(argument.ty.as_ref()?).filter(|ty| is_plain || is_known(ty))?;
            statements.extend(quote!(let #name = #private::no_argument::<#ty>()?;));
        }
        Some(statements)
    }

    /// The type without its lifetimes, and without the error of a `Result`.
    fn nameable(&self, ty: &Type) -> Option<Type> {
        let mut ty = ungroup(ty).clone();
        match &mut ty {
            Type::Reference(reference) => {
                (reference.lifetime, *reference.elem) = (None, self.nameable(&reference.elem)?)
            }
            Type::Slice(slice) => *slice.elem = self.nameable(&slice.elem)?,
            Type::Tuple(tuple) if tuple.elems.iter().all(is_primitive) => {}
            Type::Path(named) if named.qself.is_none() => {
                let mut parameters = self.function.signature.generics.type_params();
                let is_parameter = parameters.any(|parameter| named.path.is_ident(&parameter.ident));
                let mut modules = named.path.segments.iter().rev().skip(1);
                let is_associated = modules.any(|segment| segment.ident.to_string().starts_with(char::is_uppercase));
                let is_one_letter = named.path.get_ident().is_some_and(|name| name.to_string().len() == 1);
                if is_parameter || is_associated || is_one_letter || named.path.is_ident("Self") {
                    return None;
                }
                let last = named.path.segments.last_mut()?;
                let PathArguments::AngleBracketed(generics) = &mut last.arguments else { return Some(ty) };
                let types =
                    generics.args.iter().filter(|argument| matches!(argument, GenericArgument::Type(_))).count();
                if last.ident == "Result" && (types, generics.args.len()) == (2, 2) {
                    generics.args[1] = parse_quote!(());
                } else if types != 1 || !(last.ident == "Result" || is_one_of(&last.ident, CONTAINERS)) {
                    return None;
                }
                for argument in &mut generics.args {
                    match argument {
                        GenericArgument::Type(inner) => *inner = self.nameable(inner)?,
                        GenericArgument::Lifetime(lifetime) => *lifetime = Lifetime::new("'_", Span::call_site()),
                        _ => return None,
                    }
                }
            }
            _ => return None,
        }
        Some(ty)
    }
}

fn is_one_of(name: &Ident, names: &[&str]) -> bool {
    names.iter().any(|known| name == known)
}

/// Whether its methods are the standard library's.
fn is_known(ty: &Type) -> bool {
    match ty {
        Type::Reference(reference) => is_known(&reference.elem),
        Type::Slice(_) => true,
        Type::Path(named) => named.path.segments.last().is_some_and(|last| match &last.arguments {
            PathArguments::AngleBracketed(_) if is_one_of(&last.ident, &["BTreeSet", "HashSet", "Vec", "VecDeque"]) => {
                true
            }
            PathArguments::AngleBracketed(generics) => {
                generics.args.iter().any(|argument| matches!(argument, GenericArgument::Type(inner) if is_known(inner)))
            }
            _ => last.ident == "str" || is_one_of(&last.ident, PRIMITIVES),
        }),
        _ => false,
    }
}

/// A variable, or a field of one.
fn is_place(expression: &Expr) -> bool {
    match expression {
        Expr::Field(field) => is_place(&field.base),
        Expr::Group(inner) => is_place(&inner.expr),
        Expr::Reference(inner) => is_place(&inner.expr),
        _ => matches!(expression, Expr::Path(_)),
    }
}

fn is_primitive(ty: &Type) -> bool {
    matches!(ungroup(ty), Type::Path(ty) if ty.path.get_ident().is_some_and(|name| is_one_of(name, PRIMITIVES)))
}

/// Adds the variables that a plain expression uses. `None` for any other expression.
fn free_names(expression: &Expr, names: &mut Vec<Ident>) -> Option<()> {
    match expression {
        Expr::Lit(_) => Some(()),
        Expr::Path(path) => path.path.get_ident().map(|name| names.push(name.clone())),
        Expr::Field(field) => free_names(&field.base, names),
        Expr::Group(inner) => free_names(&inner.expr, names),
        Expr::Paren(inner) => free_names(&inner.expr, names),
        Expr::Reference(inner) => free_names(&inner.expr, names),
        Expr::Unary(inner) if matches!(inner.op, UnOp::Deref(_)) => free_names(&inner.expr, names),
        Expr::MethodCall(call) if is_one_of(&call.method, METHODS) && call.turbofish.is_none() => {
            free_names(&call.receiver, names)?;
            call.args.iter().try_for_each(|argument| free_names(argument, names))
        }
        Expr::Closure(closure) if closure.inputs.len() == 1 && matches!(closure.output, syn::ReturnType::Default) => {
            let Pat::Ident(parameter) = &closure.inputs[0] else { return None };
            let mut inner = Vec::new();
            free_names(&closure.body, &mut inner)?;
            // A closure that ignores its item says nothing of that item's type.
            inner
                .contains(&parameter.ident)
                .then(|| names.extend(inner.into_iter().filter(|name| *name != parameter.ident)))
        }
        _ => None,
    }
}
