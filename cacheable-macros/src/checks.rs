//! Mistakes that show in the options and the signature together.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::{Error, FnArg, GenericParam, Ident, Result, Type, WherePredicate};

use crate::options::{Attribute, Detach, Options, Setting, suggest};
use crate::signature::{Argument, Function, ungroup};
use crate::template::{Placeholder, Template};
use crate::{detach, tokens};

/// Each tag costs a read on every hit, and the entry's header counts them in one byte.
const MAX_TAGS: usize = 32;

pub(crate) fn check(attribute: Attribute, options: &Options, function: &Function) -> Result<()> {
    key_count(attribute, options)?;
    if attribute == Attribute::Batch {
        batch(options, function)?;
    }
    let of_tags =
        options.tags.iter().flat_map(Template::placeholders).filter(|placeholder| placeholder.root != "result");
    for placeholder in options.keys.iter().flat_map(Template::placeholders).chain(of_tags) {
        placeholder_name(attribute, options, function, placeholder)?;
    }
    result_tags(options, function)?;
    derived_reads(attribute, options)?;
    implied_arguments(options)?;
    condition(options, function)?;
    lifetimes(options)?;
    stale_values(options)?;
    ignored_names(options, function)?;
    if attribute != Attribute::Evict {
        return_type(function)?;
    }
    if matches!(attribute, Attribute::Cacheable | Attribute::Batch) {
        generics(options, function)?;
    }
    if options.detach == Detach::ByDefault {
        detach::check_signature(function)?;
    }
    if let Some(option) = options.spawning_option() {
        owned_arguments(option, function)?;
    }
    Ok(())
}

/// The arguments of a read that its options do not account for. Each must be a resource, such as a pool.
pub(crate) fn arguments_outside_key<'f>(options: &Options, function: &'f Function) -> Vec<&'f Argument> {
    let is_outside = |argument: &&Argument| {
        let name = argument.name.unraw().to_string();
        !(name.starts_with('_')
            || is_keyed_or_ignored(options, &name)
            || tokens::find(&options.cache, &name).is_some()
            || options.each.as_ref().is_some_and(|each| each.list.unraw() == name))
    };
    function.arguments.iter().filter(is_outside).collect()
}

fn is_keyed_or_ignored(options: &Options, name: &str) -> bool {
    options.keys.iter().any(|key| key.mentions(name)) || options.ignores(name)
}

fn key_count(attribute: Attribute, options: &Options) -> Result<()> {
    let missing = |message| Err(Error::new(Span::call_site(), message));
    match (attribute, &options.keys[..]) {
        (Attribute::Evict, []) if options.tags.is_empty() && options.admit.is_none() => {
            missing("say what to evict: `key = \"user:<id>\"` or `tags = [\"users\"]`")
        }
        (Attribute::Evict, _) => Ok(()),
        (_, []) => missing("a key is required, like `key = \"user:<id>\"`"),
        (_, [_, second, ..]) => Err(Error::new(second.span, "only #[cache_evict] takes several keys")),
        (_, [_]) if options.reads.len() > MAX_TAGS => {
            Err(Error::new(options.reads[MAX_TAGS].span, format!("`reads` has {MAX_TAGS} items at most")))
        }
        (_, [_]) => match options.tags.get(MAX_TAGS) {
            Some(tag) => Err(Error::new(tag.span, format!("an entry has {MAX_TAGS} tags at most"))),
            None => Ok(()),
        },
    }
}

fn batch(options: &Options, function: &Function) -> Result<()> {
    let Some(each) = &options.each else {
        return Err(Error::new(Span::call_site(), "name the list of ids, like `each = id in ids`"));
    };
    let list = each.list.unraw().to_string();
    if function.argument(&list).is_none_or(|argument| argument.ty.is_none()) {
        return Err(unknown_argument(&list, each.list.span(), function));
    }
    let key = &options.keys[0];
    if !key.mentions(&each.item.unraw().to_string()) || key.mentions(&list) {
        let message = format!("each id has its own entry: the key needs `<{}>`, and not `<{list}>`", each.item);
        return Err(Error::new(key.span, message));
    }
    Ok(())
}

fn placeholder_name(
    attribute: Attribute,
    options: &Options,
    function: &Function,
    placeholder: &Placeholder,
) -> Result<()> {
    let name = &placeholder.root;
    let is_item = options.each.as_ref().is_some_and(|each| each.item.unraw() == name);
    let is_constant = !placeholder.constant.is_empty() || name.starts_with(char::is_uppercase);
    if is_item || is_constant || function.argument(name).is_some() {
        return Ok(());
    }
    let message = match (name.as_str(), attribute) {
        ("self", _) if function.signature.receiver().is_some() => return Ok(()),
        ("result", Attribute::Evict) => return Ok(()),
        ("result", Attribute::Put) => {
            "a put locks its key before the body runs, so the key cannot come from the result: use #[cache_evict]"
        }
        ("result", _) => "the key is needed before the body runs, so it cannot come from the result",
        _ => return Err(unknown_argument(name, placeholder.span, function)),
    };
    Err(Error::new(placeholder.span, message))
}

/// Tags from the result are made after the body, from what could be written down before it.
fn result_tags(options: &Options, function: &Function) -> Result<()> {
    if function.argument("result").is_some() {
        let list = options.keys.iter().chain(&options.tags).find(|template| template.list().is_some());
        return list.map_or(Ok(()), |list| {
            Err(Error::new(list.span, "`[]` needs the result, which an argument's name hides"))
        });
    }
    let item = options.each.as_ref().map(|each| each.item.unraw().to_string());
    let needs_item = |tag: &&Template| tag.mentions("result") && item.as_ref().is_some_and(|item| tag.mentions(item));
    let mut misfit = options.tags.iter().find(needs_item).map(|tag| tag.span);
    for read in &options.reads {
        let (late, early): (Vec<_>, Vec<_>) =
            read.conditions.iter().partition(|condition| tokens::find(&condition.value, "result").is_some());
        if let Some(name) = late.iter().find_map(|condition| borrowed_argument(&condition.value, function)) {
            let message =
                format!("this is worked out after the body, so it cannot also use `{name}`: return what it needs");
            return Err(Error::new(name.span(), message));
        }
        let has_item = |value: &syn::Expr| item.as_ref().is_some_and(|item| tokens::find(value, item).is_some());
        if !late.is_empty() && early.iter().any(|condition| condition.is_list || has_item(&condition.value)) {
            misfit = Some(read.span);
        }
    }
    let message = "this takes values from the result, so its lists and a batch's id must come from there too";
    misfit.map_or(Ok(()), |span| Err(Error::new(span, message)))
}

fn derived_reads(attribute: Attribute, options: &Options) -> Result<()> {
    match (options.auto, &options.trusts) {
        (Some(span), _) if attribute == Attribute::Batch => Err(Error::new(
            span,
            "a batch's one statement would give each entry the rows of every id: name them, like `users(id = id)`",
        )),
        (None, Some((span, _))) => Err(Error::new(*span, "`trusts` is for `reads = auto`")),
        _ => Ok(()),
    }
}

fn borrowed_argument(expression: &syn::Expr, function: &Function) -> Option<Ident> {
    let borrowed = function.arguments.iter().filter(|argument| matches!(argument.ty, Some(Type::Reference(_))));
    let mut names = borrowed.map(|argument| argument.name.unraw().to_string()).chain(["self".to_owned()]);
    names.find_map(|name| tokens::find(expression, &name))
}

fn unknown_argument(name: &str, span: Span, function: &Function) -> Error {
    let known: Vec<String> = function.arguments.iter().map(|argument| argument.name.unraw().to_string()).collect();
    Error::new(span, format!("no argument is named `{name}`: {}", suggest(name, &known)))
}

fn implied_arguments(options: &Options) -> Result<()> {
    let has_one_placeholder = matches!(&options.keys[..], [key] if key.only_placeholder().is_some());
    for (option, named) in [("filter", &options.filter), ("admit", &options.admit), ("queue", &options.queue)] {
        if let Some(named) = named
            && named.argument.is_none()
            && !has_one_placeholder
        {
            let message = format!(
                "without exactly one plain placeholder in the key, name the value: `{option}({:?}, id)`",
                named.name.value()
            );
            return Err(Error::new(named.name.span(), message));
        }
    }
    Ok(())
}

fn condition(options: &Options, function: &Function) -> Result<()> {
    let Some(result) = tokens::find(&options.condition, "result") else { return Ok(()) };
    if function.argument("result").is_some() {
        return Ok(());
    }
    Err(Error::new(result.span(), "`condition` is decided before the body runs, so it cannot use the result"))
}

fn lifetimes(options: &Options) -> Result<()> {
    let ttl = options.setting("ttl").map(|(_, setting)| setting);
    for (name, setting) in &options.policy {
        let message = match (name.to_string().as_str(), setting, ttl) {
            ("refresh_ahead" | "hot_ttl", _, Some(Setting::Never)) => "has no effect on an entry that never expires",
            ("refresh_ahead", Setting::Time(ahead), Some(Setting::Time(ttl))) if ahead >= ttl => {
                "must be shorter than `ttl`"
            }
            ("hot_ttl", Setting::Time(hot), Some(Setting::Time(ttl))) if hot <= ttl => "must be longer than `ttl`",
            _ => continue,
        };
        return Err(Error::new(name.span(), format!("`{name}` {message}")));
    }
    Ok(())
}

fn stale_values(options: &Options) -> Result<()> {
    let queue = options.queue.as_ref().map(|queue| queue.name.span());
    let soft_timeout = options.soft_timeout.map(|(span, _)| span);
    if let (Some(_), Some(span)) = (options.background, queue) {
        return Err(Error::new(span, "a reload runs in one place: choose `background` or `queue`"));
    } else if let Some(span) = soft_timeout.filter(|_| options.background.or(queue).is_some()) {
        return Err(Error::new(span, "with `background` or `queue`, no caller waits for a reload: remove one of them"));
    } else if options.base_policy.is_some()
        || options.setting("fallback").or(options.setting("refresh_ahead")).is_some()
    {
        return Ok(());
    }
    match (options.background.or(queue).or(soft_timeout), &options.fallback_if) {
        (Some(span), _) => {
            Err(Error::new(span, "this needs a value to serve during the reload: add `fallback` or `refresh_ahead`"))
        }
        (None, Some(test)) => Err(Error::new_spanned(test, "there is no backup to hide an error: add `fallback`")),
        (None, None) => Ok(()),
    }
}

fn ignored_names(options: &Options, function: &Function) -> Result<()> {
    for ignored in &options.ignored {
        let name = ignored.unraw().to_string();
        if name != "Self"
            && function.argument(&name).is_none()
            && !generic_names(function).any(|generic| generic == ignored)
        {
            return Err(unknown_argument(&name, ignored.span(), function));
        }
    }
    Ok(())
}

fn return_type(function: &Function) -> Result<()> {
    let output = ungroup(&function.output);
    let message = match output {
        Type::Path(ty) if generic_names(function).any(|name| ty.path.is_ident(name)) => {
            "this could be a `Result`, whose errors must not be stored: return `Result<T, E>` or `Option<T>`"
        }
        Type::Infer(_) => "a cached value needs a type with a name, not `impl Trait`",
        _ => return Ok(()),
    };
    Err(Error::new_spanned(&function.signature.output, message))
}

fn generic_names(function: &Function) -> impl Iterator<Item = &Ident> {
    function.signature.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(parameter) => Some(&parameter.ident),
        GenericParam::Const(parameter) => Some(&parameter.ident),
        GenericParam::Lifetime(_) => None,
    })
}

/// A parameter that no argument determines is an input of its own, so it belongs in the key.
fn generics(options: &Options, function: &Function) -> Result<()> {
    let signature = &function.signature;
    let in_arguments = |name: &str| tokens::find(&signature.inputs, name).is_some();
    let is_argument_type = |ty: &dyn quote::ToTokens| {
        generic_names(function)
            .map(Ident::to_string)
            .any(|name| in_arguments(&name) && tokens::find(&ty, &name).is_some())
    };
    for parameter in generic_names(function) {
        let name = parameter.to_string();
        let in_inline_bound = signature
            .generics
            .type_params()
            .any(|other| is_argument_type(&other.ident) && tokens::find(&other.bounds, &name).is_some());
        let in_where_bound =
            signature.generics.where_clause.iter().flat_map(|clause| &clause.predicates).any(|predicate| {
                matches!(predicate, WherePredicate::Type(other)
                if is_argument_type(&other.bounded_ty) && tokens::find(&other.bounds, &name).is_some())
            });
        if !(in_arguments(&name) || in_inline_bound || in_where_bound || is_keyed_or_ignored(options, &name)) {
            let message = format!(
                "every `{name}` would share one entry: add a constant such as `<{name}::NAME>` to the key, or write `ignore({name})`"
            );
            return Err(Error::new(parameter.span(), message));
        }
    }
    Ok(())
}

fn owned_arguments(option: &str, function: &Function) -> Result<()> {
    for input in &function.signature.inputs {
        let is_exclusive = match input {
            FnArg::Receiver(receiver) => matches!(receiver.kind, syn::ReceiverKind::Reference(_, _, Some(_))),
            FnArg::Typed(typed) => {
                matches!(ungroup(&typed.ty), Type::Reference(reference) if reference.mutability.is_some())
            }
        };
        if is_exclusive {
            return Err(Error::new_spanned(
                input,
                format!("`{option}` copies the arguments into a task, which a `&mut` does not allow"),
            ));
        }
    }
    Ok(())
}
