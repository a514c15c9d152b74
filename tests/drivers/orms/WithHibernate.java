import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import org.hibernate.HibernateException;
import org.hibernate.Session;
import org.hibernate.SessionFactory;
import org.hibernate.Transaction;
import org.hibernate.cfg.Configuration;

/** Places the orders on standard input with Hibernate. It never retries. */
public final class WithHibernate {
  // XML in place of annotations, so that one pair of classes serves each generator.
  private static final String MAPPING =
      """
      <!DOCTYPE hibernate-mapping PUBLIC "-//Hibernate/Hibernate Mapping DTD 3.0//EN"
        "classpath://org/hibernate/hibernate-mapping-3.0.dtd">
      <hibernate-mapping default-access="field" default-lazy="false">
        <class name="WithHibernate$Order" table="orders">
          <id name="id"><generator class="%1$s"/></id>
          <property name="reference"/>
        </class>
        <class name="WithHibernate$Line" table="lines">
          <id name="id"><generator class="%1$s"/></id>
          <many-to-one name="order" column="order_id"/>
          <property name="reference"/>
          <property name="item"/>
        </class>
      </hibernate-mapping>
      """;

  static class Order {
    Long id;
    int reference;
  }

  static class Line {
    Long id;
    Order order;
    int reference;
    int item;
  }

  private WithHibernate() {}

  /** The argument names the generator of the keys: identity or sequence. */
  public static void main(String[] arguments) {
    SessionFactory factory =
        new Configuration()
            .setProperty("hibernate.connection.url", Requests.URL)
            .addXML(MAPPING.formatted(arguments[0]))
            .buildSessionFactory();
    Requests.serve(
        System.getProperty("hibernate.version"),
        (reference, items) -> place(factory, reference, items));
    factory.close();
  }

  private static List<Object> place(SessionFactory factory, int reference, int items)
      throws SQLException {
    Session session = factory.openSession();
    Transaction transaction = session.beginTransaction();
    try {
      Order order = new Order();
      order.reference = reference;
      List<Object> keys = new ArrayList<>(List.of(session.save(order)));
      for (int item = 0; item < items; item++) {
        Line line = new Line();
        line.order = order;
        line.reference = reference;
        line.item = item;
        keys.add(session.save(line));
      }
      transaction.commit();
      return keys;
    } catch (HibernateException error) {
      transaction.rollback();
      if (error.getCause() instanceof SQLException cause) {
        throw cause;
      }
      throw error;
    } finally {
      session.close();
    }
  }
}
