import java.sql.SQLException;
import java.util.List;
import java.util.Objects;
import java.util.Scanner;
import java.util.stream.Collectors;

/** What the Java programs share: the server's address, and the talk with the harness. */
final class Requests {
  static final String URL =
      "jdbc:postgresql://%s:%s/%s?user=%s"
          .formatted(
              System.getenv("PGHOST"),
              System.getenv("PGPORT"),
              System.getenv("PGDATABASE"),
              System.getenv("PGUSER"));

  /** Places an order, and gives its key and then those of its lines. */
  interface Program {
    List<Object> place(int reference, int items) throws SQLException;
  }

  private Requests() {}

  /** Answers each request on standard input with one line. */
  static void serve(String version, Program program) {
    System.out.println(version);
    try (Scanner requests = new Scanner(System.in)) {
      while (requests.hasNext()) {
        try {
          List<Object> keys = program.place(requests.nextInt(), requests.nextInt());
          System.out.println(
              keys.stream().map(Object::toString).collect(Collectors.joining(",", "placed ", "")));
        } catch (SQLException error) {
          // A failed batch keeps the server's own error behind one that quotes the statement.
          SQLException cause = Objects.requireNonNullElse(error.getNextException(), error);
          String code = Objects.requireNonNullElse(cause.getSQLState(), "none");
          System.out.println(code + " " + cause.getMessage().replaceAll("\\s+", " "));
        }
      }
    }
  }
}
