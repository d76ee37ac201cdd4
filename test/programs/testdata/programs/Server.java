import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.Executors;
import java.util.function.Supplier;

/** Keeps 300 MiB alive, and replaces a block of it for each request, so that the collector has work. */
public class Server {
    static final byte[][] blocks = new byte[300 << 5][];
    static final int[] sums = new int[blocks.length];
    static final Random random = new Random(1);
    static long hits;

    static void fill(int i) {
        blocks[i] = new byte[32 << 10];
        random.nextBytes(blocks[i]);
        sums[i] = Arrays.hashCode(blocks[i]);
    }

    static synchronized String hit() {
        fill(random.nextInt(blocks.length));
        hits++;
        return "ok";
    }

    static synchronized String state() {
        for (int i = 0; i < blocks.length; i++) {
            if (sums[i] != Arrays.hashCode(blocks[i])) return "block " + i + " is corrupt";
        }
        return Long.toString(hits);
    }

    static void route(HttpServer server, String path, Supplier<String> answer) {
        server.createContext(path, exchange -> {
            byte[] body = answer.get().getBytes();
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
            exchange.close();
        });
    }

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < blocks.length; i++) fill(i);
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 0);
        route(server, "/hit", Server::hit);
        route(server, "/state", Server::state);
        server.setExecutor(Executors.newFixedThreadPool(4));
        server.start();
    }
}
