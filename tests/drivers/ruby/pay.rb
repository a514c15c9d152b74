# frozen_string_literal: true

# Makes the payments on standard input with the pg gem. It never retries.

require 'pg'

def credit(db, account, amount)
  db.exec_params('UPDATE account SET balance = balance + $1 WHERE id = $2', [amount, account])
end

def debit(db, account, change)
  rows = db.exec_params('SELECT balance FROM account WHERE id = $1 FOR UPDATE', [account])
  balance = Integer(rows.getvalue(0, 0))
  db.exec_params('UPDATE account SET balance = $1 WHERE id = $2', [balance + change, account])
end

def fee(db, payment, amount)
  db.exec_params('INSERT INTO payment (id, amount) VALUES ($1, $2) RETURNING receipt', [payment, amount]).getvalue(0, 0)
end

def pay(db, kind, payment, account, amount)
  return fee(db, payment, amount) if kind == 'fee'

  db.transaction do
    amount = -amount if kind == 'debit'
    kind == 'debit' ? debit(db, account, amount) : credit(db, account, amount)
    db.exec_params('INSERT INTO payment (id, account, amount) VALUES ($1, $2, $3)', [payment, account, amount])
  end
  nil
end

$stdout.sync = true
db = PG.connect
puts PG::VERSION

$stdin.each_line do |line|
  kind, *numbers = line.split
  puts "paid #{pay(db, kind, *numbers.map { Integer(_1) })}"
rescue PG::Error => e
  puts "#{e.result&.error_field(PG::PG_DIAG_SQLSTATE) || 'none'} #{e.message.lines.first}"
end
