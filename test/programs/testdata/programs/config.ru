# Counts the requests for /hit, on Puma's threads.
hits = 0
lock = Mutex.new
run(lambda do |env|
  body = lock.synchronize { env['PATH_INFO'] == '/hit' ? (hits += 1) && 'ok' : hits.to_s }
  [200, { 'content-length' => body.size.to_s }, [body]]
end)
