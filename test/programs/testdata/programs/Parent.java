import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.concurrent.TimeUnit;

/** Counts the requests that find its child alive. The JVM knows a process by its ID and its start time. */
public class Parent {
    static long hits;

    static String answer(String path, Process child) throws InterruptedException {
        switch (path) {
            case "/hit":
                if (!child.toHandle().isAlive()) return "the child is taken for dead";
                hits++;
                return "ok";
            case "/end":
                child.toHandle().destroy();
                return child.waitFor(30, TimeUnit.SECONDS) ? Integer.toString(child.exitValue()) : "the child lives on";
            default:
                long listed = ProcessHandle.current().children().filter(child.toHandle()::equals).count();
                return listed == 1 ? Long.toString(hits) : "the child is not listed";
        }
    }

    public static void main(String[] args) throws Exception {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        Process child = new ProcessBuilder("sleep", "infinity").start();
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 0);
        server.createContext("/", exchange -> {
            try (exchange) {
                byte[] body = answer(exchange.getRequestURI().getPath(), child).getBytes();
                exchange.sendResponseHeaders(200, body.length);
                exchange.getResponseBody().write(body);
            } catch (InterruptedException e) {
                Thread.currentThread().interrupt();
            }
        });
        server.start();
    }
}
