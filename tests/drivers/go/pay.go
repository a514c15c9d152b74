// Pay makes the payments on standard input with pgx or lib/pq, under database/sql. It never retries.
package main

import (
	"database/sql"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	_ "github.com/jackc/pgx/v4/stdlib"
	_ "github.com/lib/pq"
)

// The linker sets these.
var pgxVersion, pqVersion string

func pay(db *sql.DB, kind string, payment, account, amount int) (receipt string, err error) {
	if kind == "fee" {
		const fee = "INSERT INTO payment (id, amount) VALUES ($1, $2) RETURNING receipt"
		err = db.QueryRow(fee, payment, amount).Scan(&receipt)
		return receipt, err
	}
	tx, err := db.Begin()
	if err != nil {
		return "", err
	}
	defer tx.Rollback()
	if kind == "credit" {
		_, err = tx.Exec("UPDATE account SET balance = balance + $1 WHERE id = $2", amount, account)
	} else {
		amount = -amount
		err = debit(tx, account, amount)
	}
	if err != nil {
		return "", err
	}
	const record = "INSERT INTO payment (id, account, amount) VALUES ($1, $2, $3)"
	if _, err = tx.Exec(record, payment, account, amount); err != nil {
		return "", err
	}
	return "", tx.Commit()
}

func debit(tx *sql.Tx, account, change int) error {
	const read = "SELECT balance FROM account WHERE id = $1 FOR UPDATE"
	var balance int
	if err := tx.QueryRow(read, account).Scan(&balance); err != nil {
		return err
	}
	_, err := tx.Exec("UPDATE account SET balance = $1 WHERE id = $2", balance+change, account)
	return err
}

func sqlState(err error) string {
	var fromServer interface{ SQLState() string }
	if errors.As(err, &fromServer) {
		return fromServer.SQLState()
	}
	return "none"
}

func main() {
	driver, version := "pgx", pgxVersion
	if os.Args[1] == "pq" {
		driver, version = "postgres", pqVersion
	}
	db, err := sql.Open(driver, "sslmode=disable")
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	fmt.Println(version)

	for {
		var kind string
		var payment, account, amount int
		if _, err := fmt.Scanln(&kind, &payment, &account, &amount); err != nil {
			return
		}
		if receipt, err := pay(db, kind, payment, account, amount); err != nil {
			message, _, _ := strings.Cut(err.Error(), "\n")
			fmt.Println(sqlState(err), message)
		} else {
			fmt.Println("paid", receipt)
		}
	}
}
