import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Objects;
import java.util.Scanner;
import javax.sql.DataSource;

/** Makes the payments on standard input with pgjdbc and HikariCP. It never retries. */
public final class Pay {
  private Pay() {}

  /** Answers each order with one line. */
  public static void main(String[] arguments) throws SQLException {
    try (HikariDataSource pool = new HikariDataSource();
        Scanner orders = new Scanner(System.in)) {
      String address = System.getenv("PGHOST") + ":" + System.getenv("PGPORT");
      pool.setJdbcUrl("jdbc:postgresql://" + address + "/" + System.getenv("PGDATABASE"));
      pool.setUsername(System.getenv("PGUSER"));
      pool.setMaximumPoolSize(2);
      try (Connection db = pool.getConnection()) {
        String driver = db.getMetaData().getDriverVersion();
        System.out.println(driver + " with HikariCP " + System.getProperty("hikari.version"));
      }
      while (orders.hasNext()) {
        String kind = orders.next();
        int payment = orders.nextInt();
        int account = orders.nextInt();
        int amount = orders.nextInt();
        try {
          System.out.println("paid " + pay(pool, kind, payment, account, amount));
        } catch (SQLException error) {
          String code = Objects.requireNonNullElse(error.getSQLState(), "none");
          System.out.println(code + " " + error.getMessage().split("\n")[0]);
        }
      }
    }
  }

  private static String pay(DataSource pool, String kind, int payment, int account, int amount)
      throws SQLException {
    // The pool rolls back a transaction that is left open.
    try (Connection db = pool.getConnection()) {
      if (kind.equals("fee")) {
        String fee = "INSERT INTO payment (id, amount) VALUES (?, ?) RETURNING receipt";
        return String.valueOf(run(db, fee, payment, amount));
      }
      db.setAutoCommit(false);
      if (kind.equals("credit")) {
        run(db, "UPDATE account SET balance = balance + ? WHERE id = ?", amount, account);
      } else {
        amount = -amount;
        int balance = run(db, "SELECT balance FROM account WHERE id = ? FOR UPDATE", account);
        run(db, "UPDATE account SET balance = ? WHERE id = ?", balance + amount, account);
      }
      String entry = "INSERT INTO payment (id, account, amount) VALUES (?, ?, ?)";
      run(db, entry, payment, account, amount);
      db.commit();
      return "";
    }
  }

  /** Runs a statement, and gives the first value of its result, if it has one. */
  private static Integer run(Connection db, String sql, int... values) throws SQLException {
    try (PreparedStatement statement = db.prepareStatement(sql)) {
      for (int index = 0; index < values.length; index++) {
        statement.setInt(index + 1, values[index]);
      }
      if (!statement.execute()) {
        return null;
      }
      ResultSet rows = statement.getResultSet();
      rows.next();
      return rows.getInt(1);
    }
  }
}
