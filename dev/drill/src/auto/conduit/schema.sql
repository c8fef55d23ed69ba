CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE users (
    id int8 PRIMARY KEY, username text COLLATE any_case NOT NULL UNIQUE, bio text NOT NULL, last_seen timestamptz
);
CREATE TABLE articles (
    id int8 PRIMARY KEY, slug text NOT NULL UNIQUE, author_id int8 NOT NULL REFERENCES users, title text NOT NULL, body text NOT NULL
);
CREATE TABLE article_tags (article_id int8 REFERENCES articles ON DELETE CASCADE, tag text, PRIMARY KEY (article_id, tag));
CREATE TABLE favorites (
    article_id int8 REFERENCES articles ON DELETE CASCADE, user_id int8 REFERENCES users, PRIMARY KEY (article_id, user_id)
);
CREATE TABLE follows (follower_id int8 REFERENCES users, followee_id int8 REFERENCES users, PRIMARY KEY (follower_id, followee_id));
CREATE TABLE comments (
    id int8 PRIMARY KEY, article_id int8 NOT NULL REFERENCES articles ON DELETE CASCADE, author_id int8 NOT NULL REFERENCES users,
    body text NOT NULL
);
CREATE INDEX ON articles (author_id);
CREATE INDEX ON article_tags (tag);
CREATE INDEX ON favorites (user_id);
CREATE INDEX ON comments (article_id);

INSERT INTO users SELECT n, 'User' || n, '' FROM generate_series(1, 200) AS n;
INSERT INTO articles SELECT n, 'article-' || n, 1 + n * 7 % 200, 'Title', 'Body' FROM generate_series(1, 1000) AS n;
INSERT INTO article_tags SELECT id, 'tag' || id * k % 31 FROM articles, generate_series(1, 2) AS k ON CONFLICT DO NOTHING;
INSERT INTO favorites SELECT id, 1 + id * k % 199 FROM articles, generate_series(1, 3) AS k ON CONFLICT DO NOTHING;
INSERT INTO follows SELECT id, 1 + id * k % 197 FROM users, generate_series(2, 6) AS k ON CONFLICT DO NOTHING;
INSERT INTO comments SELECT n, 1 + n % 1000, 1 + n % 193, 'Comment' FROM generate_series(1, 3000) AS n;

ALTER TABLE users REPLICA IDENTITY FULL;
ALTER TABLE articles REPLICA IDENTITY FULL;
ALTER TABLE comments REPLICA IDENTITY FULL;
CREATE PUBLICATION cacheable FOR ALL TABLES;
ANALYZE;
