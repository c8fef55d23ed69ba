//! What clients ask for. A few articles and users get most of it.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::queries::Filters;

const USERS: f64 = 200.0;
const ARTICLES: f64 = 1000.0;
const TAGS: f64 = 30.0;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Page {
    Profile(i64),
    Article(i64),
    Comments(i64),
    List(Filters),
    Feed,
    Tags,
}

/// With its viewer.
pub type Read = (Page, i64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Action {
    Favorite { article: i64, is_on: bool },
    Follow { followee: i64, is_on: bool },
    Comment { article: i64 },
    Edit { article: i64 },
    Publish,
    Delete { article: i64 },
    EditBio,
    LogIn,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Write {
    pub user: i64,
    /// It rises with each write, and is the id or the text of what that adds.
    pub serial: i64,
    pub action: Action,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    Read(Read),
    Write(Write),
}

pub struct Clients {
    random: Rng,
    write_share: f64,
    serial: i64,
    /// Those that may be deleted.
    published: Vec<i64>,
}

impl Clients {
    pub fn new(seed: u64, write_share: f64) -> Self {
        Self { random: Rng::with_seed(seed), write_share, serial: 10_000, published: Vec::new() }
    }

    /// From 1 on, roughly by Zipf's law.
    fn popular(&mut self, count: f64) -> i64 {
        count.powf(self.random.f64()) as i64
    }

    /// The newest are the most popular, so they are on the first pages too.
    fn article(&mut self) -> i64 {
        ARTICLES as i64 + 1 - self.popular(ARTICLES)
    }

    pub fn next(&mut self) -> Request {
        if self.random.f64() < self.write_share { Request::Write(self.write()) } else { Request::Read(self.read()) }
    }

    fn read(&mut self) -> Read {
        let (user, page) = (self.popular(USERS), self.popular(4.0) - 1);
        let viewer = if self.random.u8(..10) < 7 { 0 } else { user };
        let name = Some(format!("user{}", self.popular(USERS)));
        let page = match self.random.u8(..100) {
            0..10 => Page::Profile(self.popular(USERS)),
            10..40 => Page::Article(self.article()),
            40..60 => Page::Comments(self.article()),
            60..73 => Page::List(Filters { page, ..Filters::default() }),
            73..79 => {
                Page::List(Filters { tag: Some(format!("tag{}", self.popular(TAGS))), page, ..Filters::default() })
            }
            79..83 => Page::List(Filters { author: name, ..Filters::default() }),
            83..85 => Page::List(Filters { favorited_by: name, ..Filters::default() }),
            85..90 => return (Page::Feed, user),
            _ => return (Page::Tags, 0),
        };
        (page, viewer)
    }

    fn write(&mut self) -> Write {
        self.serial += 1;
        let (article, is_on) = (self.article(), self.random.u8(..4) > 0);
        let action = match self.random.u8(..100) {
            0..38 => Action::Favorite { article, is_on },
            38..48 => Action::Follow { followee: self.popular(USERS), is_on },
            48..68 => Action::Comment { article },
            68..78 => Action::Edit { article },
            78..80 if self.published.len() > 1 => Action::Delete { article: self.published.remove(0) },
            78..85 => {
                self.published.push(self.serial);
                Action::Publish
            }
            85..88 => Action::EditBio,
            _ => Action::LogIn,
        };
        Write { user: self.popular(USERS), serial: self.serial, action }
    }
}

impl Write {
    /// The page on which its client looks for it.
    pub fn page(&self) -> Read {
        let page = match self.action {
            Action::Favorite { article, .. } | Action::Edit { article } | Action::Delete { article } => {
                Page::Article(article)
            }
            Action::Follow { followee, .. } => Page::Profile(followee),
            Action::Comment { article } => Page::Comments(article),
            Action::Publish => Page::Article(self.serial),
            Action::EditBio | Action::LogIn => Page::Profile(self.user),
        };
        (page, self.user)
    }

    /// Whether that page shows it.
    pub fn shows_in(&self, page: &serde_json::Value) -> bool {
        match self.action {
            Action::Favorite { is_on, .. } => page["favorited"] == is_on,
            Action::Follow { is_on, .. } => page["following"] == is_on,
            Action::Comment { .. } => {
                page["items"].as_array().is_some_and(|all| all.iter().any(|one| one["id"] == self.serial))
            }
            Action::Edit { .. } => page["body"].as_str() == Some(&self.serial.to_string()),
            Action::Publish => page["tags"].as_array().is_some_and(|tags| tags.len() == 1),
            Action::Delete { .. } => page.is_null(),
            Action::EditBio => page["bio"].as_str() == Some(&self.serial.to_string()),
            Action::LogIn => !page.is_null(),
        }
    }
}
