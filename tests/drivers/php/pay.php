<?php

// Makes the payments on standard input with PDO. It never retries.

declare(strict_types=1);

$db = new PDO('pgsql:');

$run = function (string $sql, int ...$values) use ($db): mixed {
    $statement = $db->prepare($sql);
    $statement->execute($values);
    return $statement->columnCount() ? $statement->fetchColumn() : null;
};

$pay = function (string $kind, int $payment, int $account, int $amount) use ($db, $run): string {
    if ($kind === 'fee') {
        return (string) $run('INSERT INTO payment (id, amount) VALUES (?, ?) RETURNING receipt', $payment, $amount);
    }
    $db->beginTransaction();
    try {
        if ($kind === 'credit') {
            $run('UPDATE account SET balance = balance + ? WHERE id = ?', $amount, $account);
        } else {
            $amount = -$amount;
            $balance = $run('SELECT balance FROM account WHERE id = ? FOR UPDATE', $account);
            $run('UPDATE account SET balance = ? WHERE id = ?', $balance + $amount, $account);
        }
        $run('INSERT INTO payment (id, account, amount) VALUES (?, ?, ?)', $payment, $account, $amount);
        $db->commit();
        return '';
    } finally {
        if ($db->inTransaction()) {
            $db->rollBack();
        }
    }
};

echo 'PHP ', PHP_VERSION, "\n";
while ($order = fscanf(STDIN, '%s %d %d %d')) {
    try {
        echo "paid {$pay(...$order)}\n";
    } catch (PDOException $error) {
        echo $error->errorInfo[0] ?? 'none', ' ', strtok($error->getMessage(), "\n"), "\n";
    }
}
