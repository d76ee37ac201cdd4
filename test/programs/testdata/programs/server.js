// Counts requests in memory and, through libuv's file operations, in a file.
const fs = require('fs/promises');
const http = require('http');

fs.open('/tmp/hits', 'a').then((file) => {
  let hits = 0;
  http.createServer(async (request, response) => {
    let body = 'ok';
    if (request.url === '/hit') {
      hits++;
      await file.write('.');
    } else {
      const { size } = await file.stat();
      body = size === hits ? `${hits}` : `${hits} in memory, ${size} in the file`;
    }
    response.setHeader('Content-Length', body.length).end(body);
  }).listen(8080);
});
