-- A real service would keep this, and the output of `pgretry ledger sql`, in its migrations.
CREATE SCHEMA IF NOT EXISTS payments_example;

CREATE TABLE IF NOT EXISTS payments_example.account (
    id      bigint PRIMARY KEY,
    balance bigint NOT NULL CHECK (balance >= 0)
);

CREATE TABLE IF NOT EXISTS payments_example.payment (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payer  bigint NOT NULL REFERENCES payments_example.account,
    payee  bigint NOT NULL REFERENCES payments_example.account,
    amount bigint NOT NULL CHECK (amount > 0)
);

INSERT INTO payments_example.account
SELECT id, 100000 FROM generate_series(1, 10) id
ON CONFLICT (id) DO NOTHING;
