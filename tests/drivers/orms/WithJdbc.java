import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.List;

/** Places the orders on standard input with pgjdbc's generated keys. It never retries. */
public final class WithJdbc {
  private static final String ORDER = "INSERT INTO orders (reference) VALUES (?)";
  private static final String LINE =
      "INSERT INTO lines (order_id, reference, item) VALUES (?, ?, ?)";

  private WithJdbc() {}

  /** Serves on one connection. */
  public static void main(String[] arguments) throws SQLException {
    try (Connection db = DriverManager.getConnection(Requests.URL)) {
      db.setAutoCommit(false);
      Requests.serve(
          db.getMetaData().getDriverVersion(), (reference, items) -> place(db, reference, items));
    }
  }

  private static List<Object> place(Connection db, int reference, int items) throws SQLException {
    try (PreparedStatement order = db.prepareStatement(ORDER, Statement.RETURN_GENERATED_KEYS);
        PreparedStatement lines = db.prepareStatement(LINE, Statement.RETURN_GENERATED_KEYS)) {
      order.setInt(1, reference);
      order.executeUpdate();
      List<Object> keys = keysOf(order);
      for (int item = 0; item < items; item++) {
        lines.setObject(1, keys.get(0));
        lines.setInt(2, reference);
        lines.setInt(3, item);
        lines.addBatch();
      }
      lines.executeBatch();
      keys.addAll(keysOf(lines));
      db.commit();
      return keys;
    } catch (SQLException error) {
      db.rollback();
      throw error;
    }
  }

  private static List<Object> keysOf(Statement statement) throws SQLException {
    List<Object> keys = new ArrayList<>();
    try (ResultSet rows = statement.getGeneratedKeys()) {
      while (rows.next()) {
        keys.add(rows.getObject("id"));
      }
    }
    return keys;
  }
}
