// Makes the payments on standard input with node-postgres or postgres.js. It never retries.

import console from "node:console";
import { readFileSync } from "node:fs";
import process from "node:process";
import { createInterface } from "node:readline";
import pg from "pg";
import postgres from "postgres";

function nodePostgres() {
  const pool = new pg.Pool({ max: 1 });

  async function move(db, kind, payment, account, amount) {
    if (kind === "credit") {
      await db.query("UPDATE account SET balance = balance + $1 WHERE id = $2", [amount, account]);
    } else {
      amount = -amount;
      const read = "SELECT balance FROM account WHERE id = $1 FOR UPDATE";
      const [{ balance }] = (await db.query(read, [account])).rows;
      await db.query("UPDATE account SET balance = $1 WHERE id = $2", [balance + amount, account]);
    }
    const record = "INSERT INTO payment (id, account, amount) VALUES ($1, $2, $3)";
    await db.query(record, [payment, account, amount]);
  }

  async function pay(kind, payment, account, amount) {
    if (kind === "fee") {
      const fee = "INSERT INTO payment (id, amount) VALUES ($1, $2) RETURNING receipt";
      return (await pool.query(fee, [payment, amount])).rows[0].receipt;
    }
    const db = await pool.connect();
    try {
      await db.query("BEGIN");
      await move(db, kind, payment, account, amount);
      await db.query("COMMIT");
      return "";
    } catch (error) {
      await db.query("ROLLBACK");
      throw error;
    } finally {
      db.release();
    }
  }

  return { pay, end: () => pool.end() };
}

function postgresJs() {
  const sql = postgres({ max: 1, onnotice: console.error });

  async function pay(kind, payment, account, amount) {
    if (kind === "fee") {
      const [{ receipt }] = await sql`
        INSERT INTO payment (id, amount) VALUES (${payment}, ${amount}) RETURNING receipt`;
      return receipt;
    }
    await sql.begin(async (sql) => {
      if (kind === "credit") {
        await sql`UPDATE account SET balance = balance + ${amount} WHERE id = ${account}`;
      } else {
        amount = -amount;
        const [{ balance }] = await sql`
          SELECT balance FROM account WHERE id = ${account} FOR UPDATE`;
        await sql`UPDATE account SET balance = ${balance + amount} WHERE id = ${account}`;
      }
      await sql`
        INSERT INTO payment (id, account, amount) VALUES (${payment}, ${account}, ${amount})`;
    });
    return "";
  }

  return { pay, end: () => sql.end() };
}

const name = process.argv[2];
const driver = { pg: nodePostgres, postgres: postgresJs }[name]();
const manifest = `${import.meta.dirname}/node_modules/${name}/package.json`;
console.log(JSON.parse(readFileSync(manifest)).version);

for await (const line of createInterface({ input: process.stdin })) {
  const [kind, ...numbers] = line.split(" ");
  try {
    console.log(`paid ${await driver.pay(kind, ...numbers.map(Number))}`);
  } catch (error) {
    console.log(error.code ?? "none", error.message.split("\n")[0]);
  }
}
await driver.end();
