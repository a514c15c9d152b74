mod begin;
mod script;
#[cfg(test)]
mod tests;
