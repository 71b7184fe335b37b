base_url: ${SHOP_URL}/v1
headers:
  Authorization: Bearer ${SHOP_KEY}
tools:
  get_order:
    description: Looks up an order, à la carte.
    path: /orders/{id}
    parameters:
      id: {type: string}
      country: {enum: [NO, SE], default: NO}
      tags: {type: array, required: false}
      X-Trace: {type: string, in: header, required: false}
    output: {type: object, required: [id]}
    retries: 1
    price: 1e-3
    on_error:
      http_5xx: [{use: get_archived}, skip]
  get_archived:
    path: /archive/{id}
    parameters:
      id: {type: string}
      country: {type: string, required: false}
      tags: {type: array, required: false}
      X-Trace: {type: string, in: header, required: false}
  place_order:
    method: post
    path: /orders
    parameters:
      item: {type: string}
    retries: 2
    effect: {undo: cancel_order}
  cancel_order:
    method: DELETE
    path: /orders/by-item/{item}
    parameters:
      item: {type: string}
    effect: {repeatable: false}
