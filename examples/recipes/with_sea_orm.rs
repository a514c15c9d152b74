//! SeaORM. pgretry's feature is `sea-orm`.

use anyhow::Context;
use pgretry::Db;
use sea_orm::{ActiveModelTrait, Database, EntityTrait, Set};

#[allow(unreachable_pub, reason = "SeaORM's macros need public items")]
mod payment {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(schema_name = "recipes_example", table_name = "payment")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i64,
        pub amount: i64,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

pub(crate) async fn run(url: &str) -> anyhow::Result<()> {
    let db = Db::new(Database::connect(url).await?);

    let new = payment::ActiveModel { amount: Set(25), ..Default::default() };
    // `insert` consumes `new`. That is fine: each attempt gets a clone of the closure.
    let id = db.transaction(async |tx| new.insert(&**tx).await).await?.id;

    let found = db.read(async |conn| payment::Entity::find_by_id(id).one(conn).await).await?;
    println!("payment {id}: {}", found.context("the payment is gone")?.amount);
    Ok(())
}
