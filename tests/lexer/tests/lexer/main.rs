//! pgretry's lexer beside PostgreSQL's own scanner and parser, on seeded generated text.

mod statements;
mod text;
mod tokens;
